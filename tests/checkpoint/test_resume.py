"""Saving and loading gives back everything, at the same world size and at any other."""

import random

import numpy
import pytest
import torch
import torch.distributed as dist
from checkpoint.helpers import everything, same, train
from hypothesis import given
from hypothesis import strategies as st
from support.device import here, placed
from support.models import Block, Stack, batch, by_block
from support.ranks import square_mesh
from torch import nn

from composable_fsdp import (
    CheckpointError,
    MixedPrecision,
    PostLocalSGD,
    full_state_dict,
    fully_shard,
    load_checkpoint,
    replicate,
    save_checkpoint,
)
from composable_fsdp._checkpoint.reader import Checkpoint
from composable_fsdp.testing.strategies import Tree, module_trees, sharding_options


def build_tree(tree, options, seed, meta=False):
    torch.manual_seed(seed)
    with torch.device("meta" if meta else here()):
        model = tree.build()
    device = placed(model)
    for name in (*tree.units(), "") if options is not None else ():
        fully_shard(model.get_submodule(name), **options, **device)
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def save_tree(path, tree, options, blocking):
    model, optimizer = build_tree(tree, options, 0)
    train(model, optimizer, width=Tree.WIDTH)
    future = save_checkpoint(path, model, optimizer, blocking=blocking)
    assert blocking or future.result() is None
    return everything(model, optimizer)


def load_tree(path, tree, options, meta):
    model, optimizer = build_tree(tree, options, 1, meta and options is not None)
    load_checkpoint(path, model, optimizer, restore_rng=False)
    loaded = everything(model, optimizer)
    train(model, optimizer, steps=1, width=Tree.WIDTH)
    return loaded


sharded_or_plain = st.one_of(sharding_options(), sharding_options(), st.none())


@pytest.mark.transports("collectives")
@pytest.mark.slow
@given(
    tree=module_trees(3),
    worlds=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    options=st.tuples(sharded_or_plain, sharded_or_plain),
    blocking=st.booleans(),
    meta=st.booleans(),
)
def test_any_model_loads_at_any_world_size_however_it_is_sharded(
    ranks, tmp_path_factory, tree, worlds, options, blocking, meta
):
    path = tmp_path_factory.mktemp("any") / "checkpoint"
    saved = ranks(save_tree, path, tree, options[0], blocking, world=worlds[0])
    for loaded in ranks(load_tree, path, tree, options[1], meta, world=worlds[1]):
        same(loaded, saved[0])


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack, self.norm, self.own = Stack(2), nn.BatchNorm1d(6), nn.Linear(6, 6)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("offset", torch.full((6,), 0.5), persistent=False)
        self.calls = 0

    def reset_parameters(self):
        self.offset.uniform_().fill_(0.5)

    def forward(self, x):
        self.calls += dist.get_rank() + 1
        x = x * self.scale + self.offset.to(x) + random.random() + numpy.random.rand() + self.calls / 100
        return self.own(nn.functional.dropout(self.norm(self.stack(x)), 0.3))

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def hybrid(model):
    mesh = square_mesh()
    by_block(mesh=mesh)(model)


def experts_on_pairs(model):
    fully_shard(model.own, process_group=dist.new_subgroups(2)[0])
    fully_shard(model, policy={Block})


WAYS = {
    "blocks": (2, lambda model: by_block(ignored_modules=[model.own])(model)),
    "flat": (3, lambda model: fully_shard(model, policy={Block}, flatten_parameters=True)),
    "mixed": (
        2,
        lambda model: fully_shard(model, mixed_precision=MixedPrecision(param_dtype=torch.bfloat16)),
    ),
    "local": (
        2,
        lambda m: replicate(m, post_local_sgd=PostLocalSGD(1, gradient_allreduce=False), **placed(m)),
    ),
    "hybrid": (4, hybrid),
    "subgroups": (4, experts_on_pairs),
    "plain": (2, lambda model: None),
}


class OnLocalParts(torch.optim.Optimizer):
    """Its state is plain, and each rank's own."""

    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self, closure):
        torch.enable_grad()(closure)()
        for param in self.param_groups[0]["params"]:
            state, update = self.state[param], torch.zeros_like(param)
            state["sum"] = state.get("sum", 0) + param.grad.to_local()
            assert type(state["sum"]) is torch.Tensor
            update.to_local().copy_(state["sum"])
            param.sub_(update, alpha=0.01)


OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "fused": lambda params: torch.optim.Adam(params, fused=True),
    "nadam": torch.optim.NAdam,
    "adafactor": torch.optim.Adafactor,
    "sgd": lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9),
    "lbfgs": lambda params: torch.optim.LBFGS(params, lr=0.05, max_iter=2),
    "local parts": OnLocalParts,
}


def resume(path, way, kind, device=None):
    def start(seed, device=None):
        torch.manual_seed(seed)
        with torch.device(device or here()):
            model = Noisy()
        WAYS[way][1](model)
        for seed_with in (torch.manual_seed, random.seed, numpy.random.seed):
            seed_with(10 * seed + dist.get_rank())
        return model, OPTIMIZERS[kind](model.parameters())

    model, optimizer = start(1)
    train(model, optimizer)
    save_checkpoint(path, model, optimizer)
    train(model, optimizer)
    expected = everything(model, optimizer)
    model, optimizer = start(2, device)
    load_checkpoint(path, model, optimizer)
    train(model, optimizer)
    same(everything(model, optimizer), expected)


@pytest.mark.transports("collectives", "simulated")
@pytest.mark.parametrize("way", WAYS)
def test_a_resumed_run_continues_bit_for_bit(ranks, tmp_path, way):
    ranks(resume, tmp_path / "run", way, "adamw", world=WAYS[way][0])


@pytest.mark.parametrize("way", ["blocks", "local", "hybrid"])
def test_a_run_resumes_bit_for_bit_into_a_model_from_the_meta_device(wire, tmp_path, way):
    wire(resume, tmp_path / "run", way, "adamw", "meta", world=WAYS[way][0])


@pytest.mark.parametrize("kind", list(OPTIMIZERS)[1:])
def test_every_kind_of_optimizer_state_resumes(wire, tmp_path, kind):
    wire(resume, tmp_path / "run", "flat", kind)


def test_what_is_equal_is_written_once_and_what_differs_per_rank(wire, tmp_path):
    def run():
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Linear(6, 600), nn.Linear(600, 600), nn.Linear(600, 600), nn.BatchNorm1d(600)
        )
        model.register_buffer("table", torch.arange(5))
        replicate(model)
        torch.manual_seed(dist.get_rank())
        model(batch())
        save_checkpoint(tmp_path / "run", model)

    wire(run)
    checkpoint = Checkpoint(tmp_path / "run")
    first, second = ({n for n in checkpoint.file(rank).tensors if n.startswith("model/")} for rank in (0, 1))
    checkpoint.close()
    assert first & second == {"model/3.running_mean", "model/3.running_var"}
    assert second - first == {"model/2.weight"}


def test_another_world_size_gets_the_first_ranks_own_state_and_a_warning(wire, tmp_path):
    def make():
        torch.manual_seed(dist.get_rank())
        model = Noisy()
        return fully_shard(model, ignored_modules=[model.own])

    def save():
        model = make()
        model(batch())
        save_checkpoint(tmp_path / "run", model, extra=dist.get_rank() + 7, rank_extra=dist.get_rank())
        return full_state_dict(model)

    def load():
        model = make()
        before = torch.get_rng_state()
        with pytest.raises(CheckpointError, match=r"other values of own\.weight"):
            load_checkpoint(tmp_path / "run", model)
        with pytest.warns(
            UserWarning, match="size 2 .* at 3.*random state and rank_extra.*own.weight"
        ) as seen:
            result = load_checkpoint(tmp_path / "run", model, strict=False)
        assert seen[0].filename == make.__code__.co_filename
        assert (result.extra, result.rank_extra) == (7, None)
        assert torch.equal(torch.get_rng_state(), before)
        return full_state_dict(model, rank0_only=False)

    saved = wire(save)[0]
    for loaded in wire(load, world=3):
        same(loaded, saved)


def test_replicas_that_had_parted_load_as_one_into_a_sharded_model(wire, tmp_path):
    def run():
        model = replicate(Stack(1), post_local_sgd=PostLocalSGD(start_step=0, gradient_allreduce=False))
        torch.manual_seed(dist.get_rank())
        optimizer = torch.optim.Adam(model.parameters())
        train(model, optimizer)
        save_checkpoint(tmp_path / "run", model, optimizer)
        sharded = fully_shard(Stack(1))
        resumed = torch.optim.Adam(sharded.parameters())
        with pytest.warns(UserWarning, match=r"now share them.*values of stem\.weight"):
            load_checkpoint(tmp_path / "run", sharded, resumed)
        return everything(model, optimizer), everything(sharded, resumed)

    (first, loaded), (second, _) = wire(run)
    assert not torch.equal(first[0]["head.bias"], second[0]["head.bias"])
    same(loaded, first)
