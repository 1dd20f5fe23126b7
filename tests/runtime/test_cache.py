"""`weight_cache` saves gathers, and changes no result."""

from unittest import mock

import pytest
import torch
from support.device import on_accelerator, peak_bytes
from support.models import WIDTH, Flow, Stack, backward, batch, by_block, by_name, linear, loss_of
from support.ranks import on_accelerators, on_ranks, on_wire, square_mesh
from support.spy import runtime_of
from torch import nn

from composable_fsdp import (
    MixedPrecision,
    RankMismatchError,
    ShardingError,
    fully_shard,
    join,
    load_checkpoint,
    load_full_state_dict,
    no_sync,
    save_checkpoint,
    summon_full_params,
)
from composable_fsdp._runtime.units.lookup import units_in
from composable_fsdp.testing import Twins

DEPTH, LAYER = 8, 4 * WIDTH**2


def layers(depth=DEPTH, width=WIDTH):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(depth)))


def cached(size, **options):
    return lambda model: fully_shard(model, policy={nn.Linear}, weight_cache=size, **options)


def buckets_of(model):
    return [bucket for unit in units_in(model) for bucket in unit.handle.own]


def held(model):
    return sum(bucket.cached.flat.nbytes for bucket in buckets_of(model) if bucket.cached)


def gathers(model, step, warm_up=9):
    """How many buckets one step gathers, once the cache has made its choice."""
    transport, counts = buckets_of(model)[0].topologies[0].shards, []
    for _ in range(warm_up):
        step()
    gather = transport.gather
    transport.gather = lambda buckets: counts.append(len(buckets)) or gather(buckets)
    try:
        step()
    finally:
        del transport.gather
    return sum(counts)


def training(model, micro_batches=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step():
        for _ in range(micro_batches - 1):
            with no_sync(model):
                backward(model)
        backward(model)
        optimizer.step()
        optimizer.zero_grad()

    return step


@pytest.mark.parametrize(("kept", "most"), [(DEPTH, DEPTH), (DEPTH // 2, 4 + 4 * 8)])
@on_wire
def test_what_is_kept_is_gathered_once_for_all_micro_batches(kept, most):
    model = cached(kept * LAYER)(layers())
    assert DEPTH <= gathers(model, training(model, 4)) <= most
    backward(model)
    assert held(model) == kept * LAYER


@on_wire
def test_frozen_weights_are_kept_before_those_that_each_step_changes():
    model = cached(3 * LAYER)(layers())
    model[3:6].requires_grad_(False)
    gathers(model, training(model))
    assert [bool(bucket.cached) for bucket in buckets_of(model)] == [3 <= at < 6 for at in range(DEPTH)]


@pytest.mark.parametrize(
    "options", [{}, {"cpu_offload": True}, {"mixed_precision": MixedPrecision(torch.bfloat16)}], ids=str
)
@on_ranks
def test_decoding_gathers_nothing_and_keeps_the_dtype_that_computes(options):
    model = cached("1 MiB", **options)(layers())
    is_free = buckets_of(model)[0].shards.visible and not options
    found = gathers(model, torch.no_grad()(lambda: model(batch())))
    assert (found, held(model)) == (
        (DEPTH, 0) if is_free else (0, DEPTH * LAYER // (1 + ("mixed_precision" in options)))
    )


@on_wire
def test_auto_takes_what_is_left_after_the_first_steps():
    model = cached("auto")(layers())
    step = training(model)
    assert gathers(model, step, warm_up=1) > 1.5 * DEPTH
    assert gathers(model, step) == DEPTH


@on_wire
def test_a_parent_without_weights_gives_its_children_a_cache_which_goes_with_the_model():
    model = layers()
    for layer in model:
        fully_shard(layer)
    fully_shard(model, weight_cache=DEPTH * LAYER)
    assert gathers(model, training(model)) == DEPTH
    del model, layer
    assert not runtime_of(fully_shard(linear())).executor.cache.size


def through_a_kept_part(model, kept):
    """A rank's own optimizer does this. The others see no write."""
    if hasattr(weight := model.head.weight, "to_local"):
        kept.setdefault("part", weight.to_local().data).mul_(1 - 0.5 * torch.distributed.get_rank())
    else:
        weight[WIDTH // 2 :] *= 0.5


def through_a_kept_state_dict(model, kept):
    value = kept.setdefault(model, model.state_dict())["head.weight"]
    (value.to_local() if hasattr(value, "to_local") else value).mul_(0.5)


def summoned(model, kept):
    with summon_full_params(model):
        model.head.weight[0] += 1


CHANGES = {
    "in place": lambda model, _: model.head.weight.mul_(0.5),
    "through .data and a view": lambda model, _: model.head.weight.data[1].add_(1),
    "assigned": lambda model, _: setattr(model.head.weight, "data", model.head.weight.data * 0.5),
    "cast": lambda model, _: model.bfloat16().float(),
    "loaded": lambda model, _: model.load_state_dict({"head.bias": torch.rand(WIDTH)}, strict=False),
    "loaded from the first rank": lambda m, _: load_full_state_dict(
        m, {"head.bias": torch.rand(WIDTH)}, strict=False
    ),
    "summoned": summoned,
    "through a kept part": through_a_kept_part,
    "through a kept state dict": through_a_kept_state_dict,
}


@pytest.mark.parametrize("change", CHANGES)
@on_ranks
def test_every_way_of_changing_a_weight_drops_its_copy(change):
    twins, kept = Twins(lambda: Stack(1), by_block(weight_cache="1MiB")), {}
    for turn in range(3):
        for _ in range(2):
            torch.testing.assert_close(*twins.run(lambda model, _: model(batch())))
            twins.run(backward)
        for model in twins:
            torch.manual_seed(turn)
            with torch.no_grad():
                CHANGES[change](model, kept)


@pytest.mark.parametrize("earlier", ["a read", "another model's forward"])
@on_wire
def test_a_write_through_a_part_is_seen_although_the_step_has_gathered_already(earlier):
    shard = cached("1MiB", prefetch=0)
    twins, other = Twins(layers, shard), shard(layers(1))
    for _ in range(4):
        torch.testing.assert_close(*twins.run(lambda model, _: model(batch())))
        twins.run(backward)
        other[0].weight.norm(dim=-1) if earlier == "a read" else other(batch())
        twins.reference[3].weight.data.mul_(0.5)
        twins.model[3].weight.to_local().mul_(0.5)


@on_wire
def test_ranks_may_drop_a_cached_model_at_different_times():
    dropped, model = cached("1MiB")(layers(1)), fully_shard(linear())
    dropped(batch()).sum().backward()
    if torch.distributed.get_rank():
        del dropped
    runtime = runtime_of(fully_shard(linear()))
    backward(model)
    assert runtime.executor.cache.size


@on_wire
def test_auto_waits_for_two_whole_steps_of_a_program_with_two_optimizers():
    model = cached("auto")(layers())
    optimizers = [torch.optim.SGD(half.parameters(), 0.01) for half in (model[:4], model[4:])]
    for is_measured in (False, False, True):
        backward(model)
        assert bool(held(model)) == is_measured
        for optimizer in optimizers:
            optimizer.step()


def load_into_a_cached_model(path):
    model, x = by_block(weight_cache="1MiB")(Stack(1)), batch()
    before = model(x).detach()
    save_checkpoint(path, model)
    training(model)()
    assert not torch.equal(model(x), before)
    load_checkpoint(path, model)
    assert torch.equal(model(x), before)


def test_a_checkpoint_drops_the_copies(ranks, tmp_path):
    ranks(load_into_a_cached_model, tmp_path)


@on_ranks
def test_an_edit_in_one_ranks_forward_reaches_the_others_copies():
    def flow(m, x, edit=False):
        if edit:
            m.a.weight.data[0] = 1
        return m.a(x)

    twins = Twins(
        lambda: Flow(flow, a=linear().requires_grad_(False), b=linear()), by_name(weight_cache=10**6)
    )
    with torch.no_grad():
        twins.model(batch())
        twins.model(batch(), edit=twins.rank == 1)
        twins.reference(batch(), edit=True)
        torch.testing.assert_close(*twins.run(lambda model, _: model(batch())))


@pytest.mark.parametrize("begins_with_sync_point", [False, True])
@on_ranks
def test_a_step_that_one_rank_skips_is_still_named(begins_with_sync_point):
    model = cached("1MiB")(layers())
    gathers(model, training(model))
    backward(model)
    if begins_with_sync_point:
        with torch.no_grad():
            model(batch())
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        if torch.distributed.get_rank():
            torch.optim.SGD(model.parameters(), 0.1).step()
        backward(model)


@pytest.mark.parametrize("size", [3 * LAYER, "1MiB"])
@on_ranks(world=4)
def test_hybrid_sharding_with_ranks_that_skip_units(size):
    def flow(m, x, rank):
        return m.layers[rank:](x)

    twins = Twins(lambda: Flow(flow, layers=layers()), cached(size, mesh=square_mesh()))
    twins.train(lambda model, rank: loss_of(model(batch(), rank)).backward(), steps=5)


@on_accelerators
def test_the_device_holds_no_more_than_the_size_on_top():
    def peak(size):
        model = cached(size)(layers(16, 64))
        step = torch.no_grad()(lambda: [model(batch(width=64)) for _ in range(4)])
        return peak_bytes(step)

    assert on_accelerator() and 3 * 4 * 64**2 <= peak(6 * 4 * 64**2) - peak(0) <= 6 * 4 * 64**2


@pytest.mark.parametrize("size", [-1, "lots", True, 0.5, [1]])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ShardingError, match=r'weight_cache must be .* "8GiB", or "auto"'):
        fully_shard(linear(), weight_cache=size)


@pytest.mark.parametrize(
    ("size", "want"),
    [(0, 0), ("0", 0), ("0 GiB", 0), (None, 0), ("1024", 1024), (" 1 KiB", 1024), (2e3, 2000)],
)
def test_sizes_as_they_are_typed(size, want):
    assert next(units_in(fully_shard(linear(), weight_cache=size))).settings.cache.bytes == want


@on_wire
def test_a_rank_that_only_took_part_in_a_gather_takes_it_from_the_cache_too():
    """Otherwise it would wait at a sync point, and the other rank in the model's own collective."""

    def flow(self, x):
        x = self.second(self.first(x))
        if self.training:
            torch.distributed.all_reduce(torch.zeros(1, device="cpu"))
        return self.third(x)

    def build():
        return Flow(flow, first=linear(), second=linear(), third=linear())

    twins = Twins(build, by_name("first", "second", "third", weight_cache=1 << 20))
    with join(twins.model.eval()), torch.no_grad():
        if torch.distributed.get_rank() == 0:
            twins.model(batch())
    twins.model.train()
    twins.train(backward, steps=1)


@on_wire
def test_a_cached_unit_asks_the_schedule_nothing():
    model = by_block(weight_cache=1 << 20)(Stack(4))
    with torch.no_grad():
        for _ in range(4):
            model(batch())
        schedule = runtime_of(model).schedule
        with mock.patch.object(schedule, "ask", wraps=schedule.ask) as ask:
            model(batch())
    assert [call.args[0].kind for call in ask.call_args_list] == ["gather", "signal"]
