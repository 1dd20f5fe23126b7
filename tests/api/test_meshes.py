"""Hybrid sharding, subgroups, and `replicate` beside `fully_shard`."""

import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from support.device import on_accelerator
from support.models import Stack, backward, batch, by_block, loss_of
from support.ranks import on_ranks, on_wire, square_mesh
from support.spy import spy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager

from composable_fsdp import (
    PostLocalSGD,
    ShardingError,
    ShardingStrategy,
    clip_grad_norm_,
    fully_shard,
    replicate,
)
from composable_fsdp.testing import Twins, whole


def gathered(tensor):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, tensor)
    return values


@pytest.mark.parametrize("names", [("replicate", "shard"), ("dp_shard", "dp_replicate")])
@on_ranks(world=4)
def test_hybrid_sharding_shards_within_and_replicates_across(names):
    mesh = square_mesh(names)
    twins = Twins(lambda: Stack(2), by_block(mesh=mesh))
    for _ in range(4):
        twins.zero_grad()
        twins.run(backward)
        want = nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.1)
        torch.testing.assert_close(clip_grad_norm_(twins.model, 0.1), want)
        twins.step()
    twins.assert_same()
    index = mesh.get_local_rank(next(name for name in names if "shard" in name))
    torch.testing.assert_close(
        twins.model.stem.weight.to_local(), twins.reference.stem.weight.chunk(2)[index]
    )


@on_ranks(world=4)
def test_replicas_start_equal_and_stay_so_through_a_random_fill():
    mesh = square_mesh()
    for shard in (replicate, by_block(mesh=mesh), by_block(strategy=ShardingStrategy.NO_SHARD)):
        torch.manual_seed(dist.get_rank())
        model = Stack(1)
        model.register_buffer("noise", torch.randn(3))
        shard(model)
        if shard is not replicate:
            nn.init.normal_(model.head.weight)
        first, *others = gathered([whole(tensor) for tensor in (*model.parameters(), model.noise)])
        torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)


@on_wire(world=4)
def test_a_mesh_with_other_names_is_refused():
    with pytest.raises(ShardingError, match=r"named \('dp', 'tp'\)"):
        fully_shard(Stack(), mesh=square_mesh(("dp", "tp")))


@on_ranks(world=3)
def test_a_group_that_leaves_out_rank_0():
    group = dist.new_group([1, 2])
    torch.manual_seed(0)
    reference, model, x = Stack(), (torch.manual_seed(0), Stack())[1], batch(8)
    if dist.get_rank() == 0:
        with pytest.raises(ShardingError, match="Rank 0 is not in process_group"):
            fully_shard(model, process_group=group)
        return
    replicate(model.head, process_group=group)
    by_block(process_group=group, sync_module_states=True)(model)
    loss_of(reference(x)).backward()
    loss_of(model(x.chunk(2)[dist.get_rank() - 1])).backward()
    torch.testing.assert_close(
        [whole(p.grad) for p in model.parameters()], [p.grad for p in reference.parameters()]
    )


def inside(model):
    replicate(model.blocks[0])
    replicate(model.blocks[1].norm)
    by_block()(model)


def around(model):
    fully_shard(model.blocks[0])
    fully_shard(model.blocks[2])
    replicate(model)


def beside(model):
    for module, call in zip(
        (model.stem, *model.blocks, model.head), [fully_shard, replicate] * 3, strict=False
    ):
        call(module)


@pytest.mark.parametrize("shard", [inside, around, beside])
@on_ranks(world=3)
def test_replicate_mixes_in_any_nesting_also_across_a_tie(shard):
    def build():
        model = Stack()
        model.blocks[1].up.weight = model.blocks[0].up.weight
        model.blocks[2].down.weight = model.blocks[1].down.weight
        return model

    Twins(build, shard, functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, foreach=True)).train(
        backward, steps=5
    )


@pytest.mark.slow
@pytest.mark.tuning("default")
@on_ranks
def test_replicate_reduces_in_buckets_during_backward():
    depth, width = (12, 512) if on_accelerator() else (6, 256)  # Both make one and a half buckets.
    model = replicate(Stack(depth, width=width, hidden=2 * width - 8))
    seen = []
    model.stem.register_forward_hook(
        lambda m, a, out: out.register_hook(lambda _: seen.append(sent.count("reduce"))) and None
    )
    for _ in range(3):
        with spy(model) as sent:
            loss_of(model(batch(width=width))).backward()
    assert (seen[-1], sent.count("reduce")) == (1, 2)
    assert all(
        type(param) is nn.Parameter and type(param.grad) is torch.Tensor for param in model.parameters()
    )


@pytest.mark.cpu_only("DDP needs futures, which the simulated collectives lack.")
@pytest.mark.parametrize("within_subgroups", [True, False])
@on_ranks(world=4)
def test_post_local_sgd_gives_the_weights_of_ddps_hook(within_subgroups):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that package scripts its optimizers on import
        from torch.distributed.optim import PostLocalSGDOptimizer

    subgroup, _ = dist.new_subgroups(2)
    twins = Twins(lambda: Stack(1), lambda model: None)
    peer = nn.parallel.DistributedDataParallel(twins.reference)
    peer.register_comm_hook(
        hook.PostLocalSGDState(None, subgroup, 2, within_subgroups), hook.post_localSGD_hook
    )
    option = PostLocalSGD(
        start_step=2, subgroup=subgroup if within_subgroups else None, gradient_allreduce=within_subgroups
    )
    for model in (peer, replicate(twins.model, post_local_sgd=option)):
        optimizer = PostLocalSGDOptimizer(
            torch.optim.SGD(model.parameters(), 0.1), PeriodicModelAverager(3, warmup_steps=2)
        )
        torch.manual_seed(twins.rank)
        for _ in range(8):
            optimizer.zero_grad()
            backward(model)
            optimizer.step()
    torch.testing.assert_close(list(twins.model.parameters()), list(peer.parameters()))
    assert not torch.equal(*gathered(twins.model.head.weight.detach())[::2])


@on_ranks
def test_post_local_sgd_averages_within_the_host_by_default():
    Twins(Stack, lambda model: replicate(model, post_local_sgd=PostLocalSGD(start_step=1))).train(backward)


@on_ranks
def test_post_local_sgd_stays_local_after_a_cast():
    model = replicate(Stack(), post_local_sgd=PostLocalSGD(start_step=2, gradient_allreduce=False))
    torch.manual_seed(dist.get_rank())
    averaged = []
    for step in range(4):
        model.zero_grad()
        model.to(dtype := torch.float64 if step == 3 else torch.float32)
        model(torch.randn(4, 6, dtype=dtype)).square().mean().backward()
        averaged.append(torch.equal(*gathered(model.head.weight.grad.cpu())))
    assert averaged == [True, True, False, False]
