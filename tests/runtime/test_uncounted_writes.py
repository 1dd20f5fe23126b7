"""Writes to a forward's weights that torch does not count. See Note [Audits]."""

import ctypes
import functools
import itertools

import pytest
import torch
from support.models import Flow, backward, batch, by_name, linear, loss_of
from support.parity import assert_same_on_equal_batches
from support.ranks import keeping_weights, on_ranks, on_wire, pooling_from
from support.spy import spy

from composable_fsdp import RankMismatchError, ShardingStrategy, full_state_dict, fully_shard
from composable_fsdp._runtime.schedule.checks import PERIOD
from composable_fsdp._runtime.units.lookup import units_in

on_cpus = pytest.mark.cpu_only("NumPy and ctypes take no tensor from an accelerator.")


def through_a_view(layer):
    layer.weight[0].data.mul_(0.5)


def through_numpy(layer):
    layer.weight.detach().numpy()[0] *= 0.5


def through_a_pointer(layer):
    ctypes.c_float.from_address(layer.weight.data_ptr()).value *= 0.5


def through_a_kernel_that_says_so(layer):
    through_a_view(layer)
    torch.autograd.graph.increment_version(layer.weight)


def of_the_same_values(layer):
    layer.weight[:].data.clamp_(-100, 100)


def beside_a_counted_one(layer):
    layer.bias.data.mul_(0.5)
    through_a_view(layer)


def a_read_by_numpy(layer):
    layer.weight.detach().numpy().sum()


def writing(write, forwards):
    count = itertools.count()

    def flow(self, x):
        if next(count) in forwards:
            write(self.layer)
        return self.layer(x)

    return Flow(flow, layer=linear())


def assert_kept(write, forwards, work=backward):
    assert_same_on_equal_batches(lambda: writing(write, forwards), fully_shard, work, steps=7)


def in_shared_memory():
    return next(units_in(fully_shard(linear()))).handle.transport.name == "shared-memory"


@on_ranks
def test_writes_are_kept_if_the_first_forwards_make_them():
    for write in (through_a_view, of_the_same_values, beside_a_counted_one):
        assert_kept(write, range(7))


@on_ranks
def test_a_kernel_can_have_its_write_counted():
    assert_kept(through_a_kernel_that_says_so, {4})


def reads_then_writes(layer):
    (through_numpy if vars(layer).get("was_read") else a_read_by_numpy)(layer)
    layer.was_read = True


@on_cpus
@on_ranks
def test_writes_through_numpy_are_kept_once_it_has_read_a_weight():
    for smallest_pooled, forwards in itertools.product([0, float("inf")], [{0, 5}, {3, 5}]):
        with pooling_from(smallest_pooled):
            assert_kept(reads_then_writes, forwards)


@on_cpus
@pytest.mark.parametrize("options", [{}, {"weight_cache": "1MiB"}, {"cpu_offload": True}], ids=str)
@pytest.mark.parametrize("memory_format", ["contiguous_format", "channels_last"])
@on_wire
def test_a_single_later_write_through_numpy_is_refused(options, memory_format):
    model = writing(through_numpy, {4})
    model.layer = torch.nn.Conv2d(2, 2, 2).to(memory_format=getattr(torch, memory_format))
    fully_shard(model, **options)
    for _ in range(4):
        loss_of(model(torch.ones(1, 2, 3, 3))).backward()
    with pytest.raises(RankMismatchError, match=r"written to layer\.weight, .* does not count"):
        loss_of(model(torch.ones(1, 2, 3, 3))).backward()


@on_cpus
@pytest.mark.parametrize("strategy", [ShardingStrategy.NO_SHARD, ShardingStrategy.FULL_SHARD])
@on_ranks
def test_a_read_through_numpy_undoes_no_write_to_a_shard(strategy):
    def work(model):
        loss = loss_of(model(batch()))
        with torch.no_grad():
            model.state_dict()["layer.bias"].mul_(0.5)
        loss.backward()

    def shard(model):
        return fully_shard(model, strategy=strategy, cpu_offload=True)

    for forwards in ({0}, {4}):
        assert_same_on_equal_batches(
            functools.partial(writing, a_read_by_numpy, forwards), shard, work, steps=6
        )


@on_cpus
@on_wire
def test_reading_through_numpy_costs_no_messages_and_no_other_unit_an_audit():
    def sent_by(model):
        by_name("0", "1")(model)
        for _ in range(5):
            with spy(model) as sent:
                backward(model)
        return sent

    with pooling_from(0):
        reads, plain = (
            torch.nn.Sequential(writing(a_read_by_numpy, forwards), linear())
            for forwards in (range(2, 5), ())
        )
        assert sent_by(reads) == sent_by(plain)
    assert [weights.writes_unseen for unit in units_in(reads) for weights in unit.weights] == [True, False]


@on_cpus
@pytest.mark.transports("shared-memory")
@on_ranks
def test_shared_memory_keeps_a_single_later_write():
    def edit_a_kept_view(model):
        loss_of(model(batch())).backward()
        model.view.data.mul_(0.5)

    def keeping_a_view(self, x):
        self.view = self.layer.weight.detach()[0]
        return self.layer(x)

    if not in_shared_memory():
        return assert_kept(through_a_pointer, range(7))
    for write in (through_a_view, through_numpy, through_a_pointer, of_the_same_values):
        assert_kept(write, {4})
    with keeping_weights():
        assert_same_on_equal_batches(
            lambda: Flow(keeping_a_view, layer=linear()), fully_shard, edit_a_kept_view
        )


@pytest.mark.parametrize("write", [through_a_view, beside_a_counted_one])
@on_wire
def test_writes_that_start_later_are_refused(write):
    model = fully_shard(writing(write, range(5, PERIOD + 1)))
    with pytest.raises(RankMismatchError, match=r"written to layer\.weight, .* does not count"):
        for _ in range(PERIOD):
            backward(model)
        full_state_dict(model)
    full_state_dict(model)  # It merges the counted edits, which would else be left to the next test.


@pytest.mark.transports("collectives")
@on_ranks
def test_an_audit_does_not_mind_a_counted_write_by_a_tied_unit():
    forwards = itertools.count()

    def decaying(self, x):
        if next(forwards) >= 5:
            self.layer.weight.data.mul_(0.5)
        return self.layer(x)

    model = Flow(
        lambda self, x: self.child(self.layer(x)), layer=linear(), child=Flow(decaying, layer=linear())
    )
    model.child.layer.weight = model.layer.weight
    want = model.layer.weight.detach().cpu() * 0.5 ** (PERIOD - 5)
    by_name("child")(model)
    with torch.no_grad():
        for _ in range(PERIOD):
            model(batch())
    torch.testing.assert_close(
        full_state_dict(model, rank0_only=False)["layer.weight"], want, atol=0, rtol=1e-5
    )
