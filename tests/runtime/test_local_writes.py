"""Writes through `to_local()` in the middle of a step. See Note [Local writes]."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import WIDTH, Flow, batch, by_name, linear
from support.ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

from composable_fsdp import MixedPrecision, RankMismatchError, ShardingStrategy
from composable_fsdp._runtime.units.lookup import unit_around
from composable_fsdp._torch.tensors import checksum
from composable_fsdp._transport.shared_memory import SharedMemoryTransport
from composable_fsdp._transport.solo import SoloTransport
from composable_fsdp.testing import whole


def student_and_teacher(flow):
    model = Flow(flow, student=linear(), teacher=nn.Linear(WIDTH, WIDTH, bias=False))
    return by_name("student", "teacher")(model)


def train(model, steps=5):
    for _ in range(steps):
        model(batch()).sum().backward()


@pytest.mark.parametrize("when", ["inside the root", "to a kept shard", "between two of its calls"])
@on_ranks
def test_a_write_to_a_local_shard_in_the_middle_of_a_step_reaches_only_later_calls(when):
    def teach(late_rank):
        time.sleep(0.1 * (dist.get_rank() == late_rank and step == 3))  # by now the ranks follow their plan
        torch.testing.assert_close(model.teacher(x), x @ expected.T)

    def flow(m, x):
        y = m.student(x)
        with torch.no_grad():
            if when == "between two of its calls":
                teach(late_rank=0)
            (m.teacher.weight.to_local() if kept is None else kept).mul_(0.5)
            expected.mul_(0.5)
            teach(late_rank=None)
        return y

    model, x = student_and_teacher(flow), batch()
    expected = whole(model.teacher.weight).to(x.device)
    kept = model.teacher.weight.detach().to_local() if when == "to a kept shard" else None
    for step in range(5):  # noqa: B007
        (model(x) if when == "inside the root" else flow(model, x)).sum().backward()


@pytest.mark.parametrize("is_kept", [False, True], ids=["taken anew", "kept"])
@on_ranks
def test_a_write_that_torch_does_not_count_is_refused(is_kept):
    def flow(m, x):
        y = m.student(x)
        with torch.no_grad():
            (kept if is_kept else m.teacher.weight.to_local().data).mul_(0.5)
            m.teacher(x)
        return y

    model = student_and_teacher(flow)
    kept = model.teacher.weight.detach().to_local().data if is_kept else None
    with pytest.raises(RankMismatchError, match=r"teacher.weight .* that torch does not count"):
        train(model)


@on_ranks
def test_a_write_while_the_unit_runs_is_refused():
    def flow(m, x):
        with torch.no_grad():
            stored.to_local().mul_(0.5)
        return m.a(x)

    model = by_name()(Flow(flow, a=linear()))
    stored = model.a.weight
    with pytest.raises(RankMismatchError, match="while its own unit's forward ran"):
        train(model)


@on_ranks
def test_a_write_after_the_call_inside_the_root_is_refused_only_in_shared_memory():
    def flow(m, x):
        with torch.no_grad():
            outputs.append(m.teacher(x))
            m.teacher.weight.to_local().mul_(0.5)
        return m.student(x)

    model, outputs, x = student_and_teacher(flow), [], batch()
    first = whole(model.teacher.weight).to(x.device)
    if isinstance(unit_around(model.teacher).handle.transport, SharedMemoryTransport):
        with pytest.raises(RankMismatchError, match="slower ranks may still have been computing"):
            train(model)
        return
    for step in range(5):
        model(x).sum().backward()
        torch.testing.assert_close(outputs[step], x @ first.T * 0.5**step)


@on_ranks
def test_a_weight_that_is_read_around_a_write_has_the_old_and_then_the_new_values():
    def flow(m, x):
        y = m.student(x)
        with torch.no_grad():
            for late_rank in (0, 1):
                time.sleep(0.05 * (dist.get_rank() == late_rank and step == 3))
                torch.testing.assert_close(x @ m.teacher.weight, x @ expected)
                time.sleep(0.05 * (dist.get_rank() == late_rank and step == 3))
                m.teacher.weight.to_local().mul_(0.5)
                expected.mul_(0.5)
        return y

    model, x = student_and_teacher(flow), batch()
    expected = whole(model.teacher.weight).to(x.device)
    for step in range(5):  # noqa: B007
        model(x).sum().backward()


@on_ranks
def test_one_rank_alone_may_look_at_its_shards_and_keep_them():
    def flow(m, x):
        y = m.student(x)
        if dist.get_rank() == 0:
            kept.append(m.teacher.weight.detach().to_local())
        return m.teacher(y)

    model, kept = student_and_teacher(flow), []
    optimizer, before = torch.optim.SGD(model.parameters(), 0.01), whole(model.teacher.weight)
    for _ in range(5):
        train(model, steps=1)
        optimizer.step()
    assert not torch.equal(whole(model.teacher.weight), before)
    assert all(torch.equal(shard, model.teacher.weight.to_local()) for shard in kept)


@pytest.mark.parametrize("is_training", [False, True])
@on_ranks
def test_reads_follow_a_write_to_a_kept_shard_also_on_one_rank_alone(is_training):
    model, x = student_and_teacher(lambda m, x: m.student(x)), batch()
    kept, expected = model.teacher.weight.detach().to_local(), whole(model.teacher.weight).to(x.device)
    for _ in range(4):
        with torch.set_grad_enabled(is_training):
            y = model(x)
        with torch.no_grad():
            torch.testing.assert_close(x @ model.teacher.weight, x @ expected)
            kept.mul_(0.5), expected.mul_(0.5)
            if dist.get_rank() == 0 or not is_training:
                torch.testing.assert_close(x @ model.teacher.weight, x @ expected)
        if is_training:
            y.sum().backward()


@on_ranks
def test_kept_shards_are_still_watched_after_a_set_up_has_moved_them():
    def flow(m, x):
        y = m.student(x)
        with torch.no_grad():
            for name in ("first", "second"):
                time.sleep(0.01 * dist.get_rank())
                kept[name].mul_(0.5), expected[name].mul_(0.5)
                torch.testing.assert_close(m.get_submodule(name)(x), x @ expected[name].T)
        return y

    teachers = {name: nn.Linear(WIDTH, WIDTH, bias=False) for name in ("first", "second")}
    model = by_name("student", *teachers, prefetch=2)(Flow(flow, student=linear(), **teachers))
    kept = {name: teacher.weight.detach().to_local() for name, teacher in teachers.items()}
    expected = {name: whole(teacher.weight).to(batch().device) for name, teacher in teachers.items()}
    train(model, steps=1)
    for teacher in teachers.values():
        teacher.extra = nn.Parameter(torch.ones(WIDTH, device=batch().device))
    train(model, steps=4)


@on_ranks
def test_a_write_before_a_recomputed_unit_is_called_is_not_refused():
    def flow(m, x):
        x = m.stem(x)
        with torch.no_grad():
            m.block[0].weight.to_local().clamp_(-0.1, 0.1)
        return checkpoint(m.block, x, use_reentrant=False)

    model = Flow(flow, stem=linear(), block=nn.Sequential(linear(), nn.Tanh(), linear()))
    train(by_name("stem", "block.0", "block")(model))
    assert whole(model.block[0].weight).abs().max() == pytest.approx(0.1)


@on_ranks
def test_a_shard_that_was_looked_at_once_is_cast_once_a_step():
    options = {"strategy": ShardingStrategy.NO_SHARD, "mixed_precision": MixedPrecision(torch.bfloat16)}
    model = by_name("a", **options)(Flow(lambda m, x: m.a(m.a(m.a(x))), a=linear()))
    model.a.weight.detach().to_local().sum()
    train(model, steps=3)
    with mock.patch.object(SoloTransport, "gather", autospec=True, side_effect=SoloTransport.gather) as cast:
        train(model, steps=1)
    assert cast.call_count == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("numel", [512, 1 << 17])
@pytest.mark.parametrize("factor", [0.5, -1])
def test_a_checksum_shows_a_change_that_wraps_the_sum_of_the_bits_around(dtype, numel, factor):
    values = torch.randn(numel, generator=torch.Generator().manual_seed(0)).to(dtype)
    assert checksum(values) == checksum(values.clone()) != checksum(values * factor)
