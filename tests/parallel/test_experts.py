"""Units on different meshes, with the program's own all-to-all between them."""

import functools

import pytest
import torch
from support.models import loss_of
from support.parallel import Experts, Mixture, Mixtures, ParallelTwins, batch_of, expert_parallel, grid
from support.ranks import on_ranks, on_wire
from support.spy import spy
from torch import nn
from torch.testing import assert_close

from composable_fsdp import (
    MixedPrecision,
    ShardingStrategy,
    checkpoint_module,
    clip_grad_norm_,
    fully_shard,
    load_checkpoint,
    replicate,
    save_checkpoint,
)
from composable_fsdp.testing import Twins, whole

ROUTES = [[0, 1, 2, 3], [0, 0, 1, 1], [3, 3, 3, 3], [0, 2, 0, 2], [1, 1, 1, 0]]
"""In the second, third and last, half of the ranks get no token."""

WAYS = {
    "default": expert_parallel,
    "all experts apart": functools.partial(expert_parallel, dp=1, ep=4),
    "zero2": functools.partial(expert_parallel, strategy=ShardingStrategy.SHARD_GRAD_OP),
    "offload": functools.partial(expert_parallel, cpu_offload=True),
    "precision": functools.partial(expert_parallel, mixed_precision=MixedPrecision(torch.float64)),
    "recomputed": lambda model: checkpoint_module(expert_parallel(model), policy={Mixture}),
}


def routed(route):
    def work(model, rank):
        loss_of(model(batch_of(rank), torch.tensor(route, device="cpu").roll(rank))).backward()

    return work


@pytest.mark.transports("collectives", "simulated")
@pytest.mark.parametrize("way", WAYS)
@on_ranks(world=4)
def test_ranks_whose_experts_get_no_token_keep_in_step(way):
    twins = ParallelTwins(Mixtures, WAYS[way], peers=1)
    for route in ROUTES:
        twins.train(routed(route), steps=1)
    want = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.01)
    assert_close(clip_grad_norm_(twins.model, 0.01), want)


@on_wire(world=4)
def test_experts_are_gathered_before_their_layer_starts():
    model, started = expert_parallel(Mixtures(), prefetch=2), []
    for _ in range(3):
        routed(ROUTES[0])(model, 0)
    with spy(model) as sent:
        model.layers[1].experts.register_forward_pre_hook(
            lambda *_: started.extend(sent.units("gather")), prepend=True
        )
        routed(ROUTES[0])(model, 0)
    assert "layers.1.experts" in started


@on_ranks(world=4)
def test_a_stack_of_two_is_cut_into_four_equal_parts(tmp_path):
    def work(model, rank):
        loss_of(model(batch_of(rank, width=128), torch.tensor([0, 1, 1, 0]))).backward()

    twins = Twins(lambda: Experts(2, width=128))
    assert twins.model.weight.to_local().numel() == 2 * 128 * 128 // 4
    twins.train(work)
    save_checkpoint(tmp_path / "run", twins.model)
    other = fully_shard(Experts(2, width=128), strategy=ShardingStrategy.NO_SHARD)
    load_checkpoint(tmp_path / "run", other)
    assert_close(whole(other.weight), twins.reference.weight.detach())


@on_ranks(world=4)
def test_one_expert_for_two_ranks_is_cut_in_half():
    shard = functools.partial(expert_parallel, shard_size_multiple=1)
    twins = ParallelTwins(lambda: Mixtures(2, depth=1), shard, peers=1)
    assert twins.model.layers[0].experts.weight.to_local().numel() == 6 * 6 // 2
    twins.train(routed([0, 1, 1, 1]))


@pytest.mark.parametrize("api", [fully_shard, replicate])
@on_ranks(world=4)
def test_the_norm_counts_plain_experts_once_for_each_group_that_has_its_own(api):
    mesh, model = grid(dp=2, ep=2), nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(5, 1, bias=False))
    api(model[1], mesh=mesh["dp"])
    fully_shard(model)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    model[1].weight.grad = torch.full_like(model[1].weight, 2 + mesh["ep"].get_local_rank())
    assert clip_grad_norm_(model, 100.0, norm_type=1).item() == 9 + 5 * 2 + 5 * 3


def without_launch_order():
    with pytest.warns(UserWarning, match="Export NCCL_LAUNCH_ORDER_IMPLICIT=1"):
        twins = ParallelTwins(Mixtures, expert_parallel, peers=1)
    for route in ROUTES:
        twins.train(routed(route), steps=1)


def test_where_launches_keep_no_order_ours_take_turns_with_the_models(simulator):
    with simulator.fresh(4) as run:
        run(without_launch_order, env={"NCCL_LAUNCH_ORDER_IMPLICIT": "0"})
