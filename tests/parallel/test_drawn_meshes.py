"""Hypothesis draws the mesh, and for each parameter its shape and placements."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import loss_of
from support.parallel import batch_of, distribute, grid
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close

from composable_fsdp import (
    MixedPrecision,
    checkpoint_module,
    clip_grad_norm_,
    fully_shard,
    load_checkpoint,
    save_checkpoint,
)
from composable_fsdp.testing import Twins, whole
from composable_fsdp.testing.strategies import sharding_options

MESHES = {
    4: [{"shard": 2, "a": 2}, {"a": 2, "shard": 2}, {"shard": 1, "a": 4}, {"shard": 1, "a": 2, "b": 2}],
    6: [{"shard": 3, "a": 2}, {"shard": 2, "a": 3}],
    8: [{"replicate": 2, "shard": 2, "a": 2}, {"shard": 2, "a": 2, "b": 2}, {"a": 2, "shard": 4}],
}
cuts = st.none() | st.integers(0, 2)
parameters = st.tuples(st.lists(st.integers(1, 7), min_size=1, max_size=3), st.none() | st.tuples(cuts, cuts))
"""A shape, and unless it is plain the dimension that each of the mesh's cuts."""
layers = st.lists(st.lists(parameters, min_size=1, max_size=3), min_size=1, max_size=3).filter(
    lambda drawn: any(dims for params in drawn for _, dims in params)
)


class Layer(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x):
        for weight in self.weights:
            squared = weight * weight
            values = (squared.full_tensor() if isinstance(squared, DTensor) else squared).flatten()
            phases = torch.arange(len(values) * x.shape[1], dtype=x.dtype).view(len(values), -1).sin()
            x = (x * (1 + values @ phases / len(values))).tanh()
        return x


def shard(model, drawn, sizes, options, recompute):
    mesh = grid(**sizes)
    data, peers = (tuple(name for name in sizes if (len(name) > 1) == is_data) for is_data in (True, False))
    for layer, params in zip(model, drawn, strict=True):
        for index, (shape, dims) in enumerate(params):
            if dims:
                placements = [Replicate() if dim is None else Shard(dim % len(shape)) for dim in dims]
                distribute(layer.weights, str(index), mesh[peers], placements[: len(peers)])
        if recompute:
            checkpoint_module(layer)
    fully_shard(model, policy={Layer}, mesh=mesh[data], **options)


def train(drawn, meshes, options, recompute, path):
    def build():
        return nn.Sequential(*(Layer([shape for shape, _ in params]) for params in drawn))

    def work(model, rank):
        place = torch.unravel_index(torch.tensor(rank, device="cpu"), tuple(meshes[0].values()))
        index = sum(
            int(at) * 10**dim
            for dim, (name, at) in enumerate(zip(meshes[0], place, strict=True))
            if len(name) > 1
        )
        loss_of(model(batch_of(index))).backward()

    first, second = (
        functools.partial(shard, drawn=drawn, sizes=sizes, options=options, recompute=recompute)
        for sizes in meshes
    )
    twins = Twins(build, first)
    twins.train(work, steps=2)
    assert_close(
        clip_grad_norm_(twins.model, 1e-3), nn.utils.clip_grad_norm_(twins.reference.parameters(), 1e-3)
    )
    save_checkpoint(path, twins.model, twins.optimizers[1])
    resumed = Twins(build, second)
    load_checkpoint(path, resumed.model, resumed.optimizers[1])
    for want, got in zip(twins.reference.parameters(), resumed.model.parameters(), strict=True):
        assert_close(whole(got), want.detach())
        momenta = resumed.optimizers[1].state[got], twins.optimizers[0].state[want]
        assert_close(*(whole(state["momentum_buffer"]) for state in momenta))


@pytest.mark.transports("collectives", "simulated")
@pytest.mark.hypothesis
@pytest.mark.parametrize("world", [4, *(pytest.param(size, marks=pytest.mark.soak) for size in (6, 8))])
@given(data=st.data(), drawn=layers, options=sharding_options(), wider=st.booleans(), recompute=st.booleans())
def test_any_placements_train_and_resume_on_another_mesh(
    ranks, tmp_path_factory, world, data, drawn, options, wider, recompute
):
    meshes = [data.draw(st.sampled_from(MESHES[world])) for _ in range(2)]
    options["mixed_precision"] = MixedPrecision(torch.float64) if wider else None
    ranks(train, drawn, meshes, options, recompute, tmp_path_factory.mktemp("run"), world=world)


@pytest.mark.cpu_only(reason="eight simulated ranks are left to the soak")
def test_hybrid_sharding_beside_tensor_parallelism_on_eight_ranks(wire, tmp_path):
    drawn = [[([5, 3], (0, 1)), ([3], None)], [([7, 7], (1, 0)), ([2], (None, None))]]
    wire(train, drawn, MESHES[8][:2], {}, False, tmp_path / "run", world=8)
