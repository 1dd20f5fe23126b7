"""Gradients that travel narrow, and buckets that travel in two levels, give the same sums in fewer bytes."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from support import accelerator
from support.adapter import sharded
from support.hosts import counting, hosts_of
from support.models import Stack, backward, batch, by_block, by_name, linear, loss_of
from support.ranks import on_simulator, on_wire, shrunk_tuning
from support.spy import runtime_of
from torch import nn

from composable_fsdp import (
    MixedPrecision,
    clip_grad_norm_,
    fully_shard,
    load_checkpoint,
    no_sync,
    save_checkpoint,
)
from composable_fsdp._runtime.units.lookup import units_in
from composable_fsdp._transport.levels import TwoLevelTransport, ranks_per_host
from composable_fsdp.testing import Twins, whole

BFLOAT16 = MixedPrecision(torch.bfloat16, torch.float32)
HOSTS = pytest.mark.parametrize("size", [2, 4], ids=["two hosts", "one host"])


def transport_of(model):
    return next(unit for unit in units_in(model) if unit.handle.own).handle.own[0].topologies[0].shards


def numel_of(model):
    return sum(bucket.spec.layout.full_numel for unit in units_in(model) for bucket in unit.handle.own)


@pytest.mark.parametrize(
    ("hosts", "want"),
    [("aabb", 2), ("aaaa", 4), ("abab", 1), ("aaab", 1), ("aab", 1), ("abc", 1), ("aabbaa", 1)],
)
def test_only_equal_hosts_of_neighbours_are_levels(hosts, want):
    assert ranks_per_host(list(hosts)) == want


def as_launched():
    twins = Twins(Stack, by_block())
    twins.train(backward)
    return type(transport_of(twins.model)) is TwoLevelTransport


@pytest.mark.slow
def test_the_launcher_says_which_ranks_share_a_host_and_a_ring_can_be_asked_for(wire):
    with wire.fresh(4) as run:
        assert run(as_launched, env={"LOCAL_WORLD_SIZE": "2"}) == [True] * 4
        assert run(as_launched, env={"COMPOSABLE_FSDP_TRANSPORT": "ring"}) == [False] * 4


OPTIONS = [
    {},
    {"prefetch": 2, "flatten_parameters": True},
    {"cpu_offload": True, "shard_size_multiple": 3},
    {"weight_cache": 1200, "gradient_divisor": 4},
]


@on_wire(world=4)
def test_two_levels_train_as_one_process_also_where_ranks_skip_units():
    def work(model, rank):
        x = model.stem(batch())
        for block in model.blocks[rank % 3 :]:
            x = block(x)
        loss_of(x).backward()

    with hosts_of(2), shrunk_tuning():
        for options in OPTIONS:
            twins = Twins(Stack, by_block(**options))
            assert type(transport_of(twins.model)) is TwoLevelTransport
            twins.train(backward, 4)
            twins.train(work, 2)


@on_wire(world=4)
def test_small_units_with_tied_weights_share_a_message_in_two_levels():
    def build():
        model = nn.Sequential(*(linear(bias=False) for _ in range(20)))
        for first, second in zip(model[::2], model[1::2], strict=True):
            second.weight = first.weight
        return model

    with hosts_of(2):
        Twins(build, lambda model: fully_shard(model, policy={nn.Linear})).train(backward)


@on_wire(world=4)
def test_two_hosts_send_each_other_half_of_what_a_ring_would():
    with hosts_of(2):
        model = by_name("blocks.0", "blocks.1", "blocks.2", prefetch=1)(Stack())
        for _ in range(4):
            with counting(transport_of(model).across) as traffic, torch.no_grad():
                model(batch())
    assert 2 * traffic.sent == 4 * numel_of(model) // 2  # from a host's two ranks


def own_gradients(work, rank):
    torch.manual_seed(0)
    model = Stack().bfloat16()
    torch.manual_seed(rank)
    work(model)
    return [param.grad.double() for param in model.parameters()]


def low_backward(model):
    loss_of(model(batch().bfloat16())).backward()


@HOSTS
@pytest.mark.parametrize("shrunk", [False, True])
@on_wire(world=4)
def test_bfloat16_gradients_travel_as_they_are_and_are_summed_in_float32(size, shrunk):
    want = [sum(each) / 4 for each in zip(*(own_gradients(low_backward, r) for r in range(4)), strict=True)]
    with hosts_of(size), shrunk_tuning() if shrunk else contextlib.nullcontext():
        torch.manual_seed(0)
        model = by_block(mixed_precision=BFLOAT16, weight_cache="1MiB")(Stack())
        transport = transport_of(model)
        for _ in range(4):
            model.zero_grad(), torch.manual_seed(dist.get_rank())
            with counting(transport.within if size == 2 else transport) as traffic:
                low_backward(model)
    assert traffic.sent == 2 * numel_of(model) * (size - 1) // size
    for param, mean in zip(model.parameters(), want, strict=True):
        torch.testing.assert_close(whole(param.grad), mean.float(), rtol=2e-7, atol=1e-12)


@HOSTS
@on_wire(world=4)
def test_wider_gradients_on_some_ranks_are_not_rounded_on_their_way(size):
    fine = 1 + 2**-12

    def gradient(work):
        torch.manual_seed(0)
        model = by_block(mixed_precision=BFLOAT16)(Stack())
        for _ in range(3):
            model.zero_grad(), work(model)
        return whole(model.blocks[1].up.weight.grad)

    def once(model):
        torch.manual_seed(1)
        backward(model)

    def hooked(model):
        hook = model.blocks[1].up.weight.register_hook(lambda grad: grad * fine) if dist.get_rank() else None
        once(model)
        hook and hook.remove()

    def thrice(model):
        with no_sync(model):
            once(model), once(model)
        once(model)

    with hosts_of(size):
        plain = gradient(once)
        torch.testing.assert_close(gradient(hooked), plain * (1 + 3 * fine) / 4, rtol=3e-7, atol=0)
        torch.testing.assert_close(gradient(thrice), 3 * plain, rtol=3e-7, atol=0)


@on_wire
def test_hooks_and_autograd_grad_see_the_stored_dtype_also_where_gradients_are_reduced_narrow():
    model, seen = by_block(mixed_precision=MixedPrecision(torch.bfloat16))(Stack()), []
    weight = model.blocks[0].up.weight
    loss = loss_of(model(batch()))
    weight.register_hook(lambda grad: seen.append(grad.dtype))
    loss.backward()
    assert seen == [torch.float32]
    assert torch.autograd.grad(loss_of(model(batch())), model.head.weight)[0].dtype == torch.float32


def resume(folder, size):
    def steps(model, optimizer, which):
        for step in which:
            torch.manual_seed(10 * step + dist.get_rank())
            backward(model), clip_grad_norm_(model, 0.1), optimizer.step(), optimizer.zero_grad()
        return [whole(param) for param in model.parameters()]

    def start():
        model = by_block(mixed_precision=BFLOAT16)(Stack(10))
        return model, torch.optim.Adam(model.parameters())

    with hosts_of(size):
        steps(*(first := start()), range(4))
        save_checkpoint(folder, *first)
        want = steps(*first, range(4, 6))
        load_checkpoint(folder, *(second := start()))
        torch.testing.assert_close(steps(*second, range(4, 6)), want, rtol=0, atol=0)


@HOSTS
@pytest.mark.slow
def test_a_resumed_run_continues_bit_for_bit(wire, tmp_path, size):
    wire(resume, tmp_path / "step", size, world=4)


@pytest.mark.usefixtures("current_device")
@on_wire(world=4)
def test_the_adapter_regathers_within_the_group_of_reshard_after_forward():
    twins = Twins(Stack, lambda model: sharded(model, reshard_after_forward=2))
    twins.train(backward, 4)
    executor = runtime_of(twins.model).executor
    (levels,) = {route.levels for route in executor.routes.values() if route.levels and route.bucket()}
    loss = loss_of(twins.model(batch()))
    assert executor.cache.kept_bytes() == 4 * numel_of(twins.model) // 2
    with counting(levels.across) as across, counting(levels.within) as within:
        loss.backward()
    assert across.sent == 0 < within.sent and executor.cache.kept_bytes() < 4 * numel_of(twins.model) // 2


@on_simulator(world=4)
def test_the_network_and_the_links_work_at_the_same_time_and_beside_the_computation():
    with hosts_of(2):
        model = by_block(prefetch=1, mixed_precision=BFLOAT16)(Stack(6))
        for _ in range(4):
            with accelerator.trace() as step:
                backward(model)
    gathers = step.named("gather")
    assert any(first.overlaps(second) for first in gathers for second in gathers)
    for name in ("alltoall", "reduce_scatter"):
        assert any(product.overlaps(work) for product in step.named("mm") for work in step.named(name))
