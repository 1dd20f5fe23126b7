"""DTensor parameters, sharded further, against one plain process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from support.adapter import seeded, sharded
from support.device import here, peak_bytes
from support.models import Block, Stack, loss_of
from support.parallel import ParallelTwins, batch_of, distribute, grid, parallelize, tensor_parallel
from support.ranks import on_accelerators, on_ranks, on_wire
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.testing import assert_close

from composable_fsdp import (
    MixedPrecision,
    RankMismatchError,
    ShardingError,
    ShardingStrategy,
    checkpoint_module,
    clip_grad_norm_,
    distribute_optimizer,
    fsdp2,
    full_state_dict,
    fully_shard,
    join,
    load_checkpoint,
    no_sync,
    replicate,
    save_checkpoint,
    summon_full_params,
)

OPTIONS = {
    "default": {},
    "sequence": {"sequence": True},
    "zero2": {"strategy": ShardingStrategy.SHARD_GRAD_OP},
    "no_shard": {"strategy": ShardingStrategy.NO_SHARD, "sequence": True},
    "flat": {"flatten_parameters": True},
    "offload": {"cpu_offload": True, "sequence": True},
    "cache": {"weight_cache": "1MiB"},
    "precision": {"mixed_precision": MixedPrecision(torch.float64)},
    "one unit": {"policy": None, "sync_module_states": True},
}


@pytest.mark.transports("collectives", "simulated")
@pytest.mark.parametrize("name", OPTIONS)
@on_ranks(world=4)
def test_sizes_that_divide_by_neither_mesh_train_as_in_one_process(name):
    twins = ParallelTwins(lambda: Stack(2), functools.partial(tensor_parallel, **OPTIONS[name]))
    twins.train()


@on_ranks(world=4)
def test_a_module_sees_its_dtensor_and_a_rank_keeps_a_quarter():
    torch.manual_seed(0)
    model, seen = tensor_parallel(Stack(1, hidden=8)), []
    up = model.blocks[0].up
    up.register_forward_hook(lambda module, *_: seen.append(module.weight))
    model(batch_of(0))
    assert type(seen[0]) is DTensor and seen[0].placements == (Shard(0),)
    assert seen[0].device_mesh == grid(dp=2, tp=2)["tp"] and seen[0].to_local().shape == (4, 6)
    assert up.weight.shape == (8, 6) and up.weight.to_local().shape == (2, 6)


@on_ranks(world=4)
def test_replicated_units_take_dtensors_too():
    def shard(model):
        mesh = grid(dp=2, tp=2)
        fully_shard(parallelize(model, mesh["tp"], sequence=True).blocks[0], mesh=mesh["dp"])
        replicate(model, mesh=mesh["dp"])

    ParallelTwins(lambda: Stack(2), shard).train()


@on_ranks(world=2)
def test_a_data_parallel_mesh_of_one_rank():
    ParallelTwins(lambda: Stack(1), functools.partial(tensor_parallel, dp=1)).train()


@pytest.mark.parametrize("reentrant", [None, True])
@on_ranks(world=4)
def test_recomputation(reentrant):
    def shard(model):
        tensor_parallel(model, sequence=True)
        for block in model.blocks if reentrant else ():
            block.forward = functools.partial(
                torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=True
            )
        return model if reentrant else checkpoint_module(model, policy={Block})

    ParallelTwins(lambda: Stack(2), shard).train()


@on_ranks(world=4)
def test_no_sync_and_micro_batches():
    def work(model, rank):
        with no_sync(model) if model is twins.model else torch.enable_grad():
            loss_of(model(twins.batch(rank, rows=2))).backward()
        twins.backward(model, rank)
        loss_of(model(twins.batch(rank, rows=6))).backward()

    twins = ParallelTwins(lambda: Stack(2), functools.partial(tensor_parallel, sequence=True))
    twins.train(work)


@pytest.mark.parametrize("order", [1, 2, float("inf")])
@on_ranks(world=4)
def test_the_norm_counts_each_element_once(order):
    twins = ParallelTwins(lambda: Stack(2), functools.partial(tensor_parallel, sequence=True))
    twins.run(twins.backward)
    for limit, clip in (
        (0.2, clip_grad_norm_),
        (0.1, lambda m, *a: nn.utils.clip_grad_norm_(m.parameters(), *a)),
    ):
        want = nn.utils.clip_grad_norm_(twins.reference.parameters(), limit, order)
        assert_close(clip(twins.model, limit, order), want)
        twins.assert_same()


@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Muon"])
@on_ranks(world=4)
def test_optimizers_that_look_at_whole_matrices(name):
    def make(params):
        return getattr(torch.optim, name)([param for param in params if param.ndim == 2], lr=0.01)

    ParallelTwins(lambda: Stack(1), tensor_parallel, make).train(
        steps=2, atol=2e-3 if name == "Muon" else 1e-5
    )


@on_ranks(world=4)
def test_a_model_on_the_meta_device_gets_the_values_of_one_that_is_not_parallel():
    def filled(shard):
        torch.manual_seed(3)
        with torch.device("meta"):
            model = Stack(2)
        return dict(full_state_dict(shard(model), rank0_only=False))

    plain = filled(lambda model: fully_shard(model, policy={Block}, device_id=here()))
    assert_close(filled(tensor_parallel), plain, rtol=0, atol=0)


@on_ranks(world=4)
def test_summoned_weights_are_whole_run_and_are_written_back():
    twins = ParallelTwins(lambda: Stack(1))
    twins.run(twins.backward)
    with summon_full_params(twins.model, with_grads=True), torch.no_grad():
        for model in twins:
            model.blocks[0].down.weight[:, 5] = 2
            model.head.bias[1] = 3
        assert_close(*(model.blocks[0].up.weight.grad for model in twins))
        assert_close(*(model(batch_of(0)) for model in twins))
    twins.assert_same()
    twins.train(steps=1)


@on_ranks(world=4)
def test_edits_reads_hooks_and_copies_see_the_whole_weight():
    def work(model, rank):
        weight = model.blocks[0].up.weight
        (loss_of(model(twins.batch(rank))) + weight.square().sum() / 10).backward()

    twins = ParallelTwins(lambda: Stack(1))
    for model in twins:
        torch.manual_seed(1)
        nn.init.normal_(model.blocks[0].up.weight)
        model.blocks[0].down.weight.data[1:3, 2:6].mul_(2)
        model.blocks[0].down.weight.register_hook(lambda grad: grad * torch.arange(7.0))
    twins.train(work)
    assert_close(copy.deepcopy(twins.model)(batch_of(0)), twins.reference(batch_of(0)))
    got, want = (model.blocks[0].up.weight.detach() for model in (twins.model, twins.reference))
    for reduce in (torch.sum, torch.max, torch.mean, torch.norm):
        assert_close(reduce(got), reduce(want))


@on_accelerators(world=4)
def test_a_gathered_dtensor_is_not_kept_for_backward():
    torch.manual_seed(0)
    model = tensor_parallel(Stack(12, width=64, hidden=256), prefetch=1)
    block = 2 * 64 * 256 * 4 // 2
    for _ in range(3):
        loss_of(model(batch_of(0, width=64))).backward()
    assert peak_bytes(lambda: model(batch_of(0, rows=1, width=64))) < 6 * block


@on_ranks(world=4)
def test_sync_module_states_reaches_the_tensor_parallel_ranks_too():
    def build(seed):
        torch.manual_seed(seed)
        model = Stack(1)
        model.register_buffer("noise", torch.randn(3))
        return model

    model, mesh = build(dist.get_rank()), grid(dp=2, tp=2)
    rows = torch.full((2,), float(dist.get_rank()))
    model.register_buffer("rows", DTensor.from_local(rows, mesh["tp"], [Shard(0)]), persistent=False)
    tensor_parallel(model, sync_module_states=True)
    assert_close(dict(full_state_dict(model, rank0_only=False)), dict(build(0).state_dict()))
    assert model.rows.full_tensor().tolist() == [0, 0, 1, 1]
    layer = nn.Linear(4, 4, device="meta" if dist.get_rank() else here())
    distribute(layer, "weight", mesh["tp"], [Shard(0)])
    with pytest.raises(ShardingError, match="the first rank has only its own shard"):
        fully_shard(layer, mesh=mesh["dp"], sync_module_states=True, device_id=here())


def block_by_block(model, shard=fully_shard):
    """The stem gets a unit that knows nothing of the DTensors."""
    mesh = grid(dp=2, tp=2)
    shard(parallelize(model, mesh["tp"]).stem, mesh=mesh["dp"])
    return sharded(model, shard, mesh=mesh["dp"])


def from_meta(seed):
    torch.manual_seed(seed)
    with torch.device("meta"):
        return Stack(1)


def with_own_norm(seed):
    model = seeded(lambda: Stack(1))
    nn.init.constant_(model.blocks[0].norm.weight, seed)
    return model


def with_own_buffer(seed, persistent=True):
    model = seeded(lambda: Stack(1))
    model.head.register_buffer("noise", torch.full((3,), seed), persistent)
    return model


OWN_SEEDS = {
    "plain": (lambda seed: tensor_parallel(seeded(seed=seed)), "blocks|stem"),
    "replicated": (lambda seed: tensor_parallel(with_own_norm(seed), sequence=True), r"blocks\.0\.norm"),
    "buffer": (lambda seed: tensor_parallel(with_own_buffer(seed)), r"head\.noise"),
    "meta": (
        lambda seed: block_by_block(from_meta(seed), functools.partial(fully_shard, device_id=here())),
        "stem",
    ),
    "adapter": (lambda seed: block_by_block(seeded(seed=seed), fsdp2.fully_shard), "stem"),
}


@pytest.mark.parametrize("name", OWN_SEEDS)
@on_ranks(world=4)
def test_copies_that_differ_are_refused_on_all_ranks(name):
    build, culprit = OWN_SEEDS[name]
    model = build(int(dist.get_rank() == 1))
    for _ in range(2):
        with pytest.raises(RankMismatchError, match=f"Ranks 0 and 1 hold copies of ({culprit})"):
            model(batch_of(0))


@on_ranks(world=4)
def test_own_seeds_give_one_model_if_the_copies_end_up_equal(tmp_path):
    mesh, rank = grid(dp=2, tp=2), dist.get_rank()
    save_checkpoint(tmp_path / "run", tensor_parallel(seeded(lambda: Stack(1))))
    load_checkpoint(tmp_path / "run", loaded := tensor_parallel(seeded(lambda: Stack(1), rank)))
    for model in (
        loaded,
        tensor_parallel(from_meta(rank)),
        tensor_parallel(seeded(lambda: Stack(1), mesh["dp"].get_local_rank())),
        tensor_parallel(with_own_buffer(rank, persistent=False)),
    ):
        plain = Stack(1)
        plain.load_state_dict(full_state_dict(model, rank0_only=False))
        assert_close(model(batch_of(0)), plain(batch_of(0)))


@on_ranks(world=4)
def test_dropout_needs_one_seed_for_the_ranks_that_share_a_batch():
    model, batch = seeded(lambda: Stack(1)), grid(dp=2, tp=2)["dp"].get_local_rank()
    model.stem = nn.Sequential(model.stem, nn.Dropout(0.5))
    tensor_parallel(model)
    torch.manual_seed(batch)
    for _ in range(2):
        loss_of(model(batch_of(batch))).backward()
    torch.manual_seed(dist.get_rank())
    with pytest.raises(RankMismatchError, match="Ranks 0 and 1 share a batch"):
        loss_of(model(batch_of(batch))).backward()
    model.eval()
    loss_of(model(batch_of(batch))).backward()


@on_ranks(world=4)
def test_experts_and_trained_copies_may_differ(tmp_path):
    mesh, rank = grid(dp=2, tp=2), dist.get_rank()
    model = seeded(lambda: Stack(1))
    model.head = fully_shard(seeded(seed=rank).head, mesh=mesh["dp"])
    before = model.head.weight.to_local().clone()
    fully_shard(model)(batch_of(rank))
    assert_close(model.head.weight.to_local(), before)
    trained = tensor_parallel(with_own_buffer(0))
    want = trained(batch_of(0))
    trained.head.noise += rank
    save_checkpoint(tmp_path / "run", trained)
    load_checkpoint(tmp_path / "run", resumed := tensor_parallel(with_own_buffer(0)))
    for model in (trained, copy.deepcopy(trained), resumed):
        assert_close(model(batch_of(0)), want)
        assert model.head.noise[0] == rank


@on_wire(world=4)
def test_an_ignored_dtensor_counts_once_for_each_data_parallel_rank():
    model, mesh = Stack(1), grid(dp=2, tp=2)
    up = parallelize(model, mesh["tp"]).blocks[0].up
    fully_shard(model, mesh=mesh["dp"], ignored_modules=[up])
    up.weight.grad = torch.ones_like(up.weight)
    assert clip_grad_norm_(model, 42.0, norm_type=1).item() == 2 * 7 * 6
    assert_close(up.weight.grad.full_tensor(), torch.full((7, 6), 0.5))


def _distributed(placement, dim="tp"):
    layer = nn.Linear(4, 4)
    distribute(layer, "weight", grid(dp=2, tp=2)[dim], [placement])
    return layer


def _partial():
    layer = nn.Linear(4, 4)
    layer.weight = nn.Parameter(
        DTensor.from_local(layer.weight.detach(), grid(dp=2, tp=2)["tp"], [Partial()])
    )
    return layer


@on_wire(world=4)
def test_what_cannot_work_is_refused_and_leaves_the_model_alone():
    data = grid(dp=2, tp=2)["dp"]
    for layer, mesh, message in (
        (_distributed(Shard(0)), None, "overlaps the one to shard over"),
        (_distributed(Replicate(), "dp"), data, "overlaps the one to shard over"),
        (_partial(), data, "Only Shard and Replicate"),
    ):
        with pytest.raises(ShardingError, match=message):
            fully_shard(layer, mesh=mesh)
        assert type(layer.weight) is DTensor and type(layer.bias) is nn.Parameter
    for divisor in (0, -1, float("nan"), "4", True):
        with pytest.raises(ShardingError, match="gradient_divisor"):
            fully_shard(nn.Linear(1, 1), gradient_divisor=divisor)
    model = tensor_parallel(seeded(lambda: Stack(1)))
    with pytest.raises(ShardingError, match="join can't follow the collectives of tensor"), join(model):
        pass
    loss_of(model(batch_of(0))).backward()
    with pytest.raises(ShardingError, match="since it was a DTensor"):
        distribute_optimizer(torch.optim.Muon, [model.blocks[0].up.weight]).step()
