"""Saving and loading gives back everything, at the same world size and at any other."""

import copy
import random
import warnings
from collections import Counter, OrderedDict

import numpy
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from support.models import Block, Stack, batch, loss_of
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close

from composable_fsdp import (
    CheckpointError,
    MixedPrecision,
    PostLocalSGD,
    checkpoint_module,
    full_state_dict,
    fully_shard,
    load_checkpoint,
    replicate,
    save_checkpoint,
)
from composable_fsdp._checkpoint.reader import Checkpoint
from composable_fsdp.testing.strategies import Tree, module_trees, sharding_options


def whole(value):
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if hasattr(value, "full_tensor") else value).detach().clone()
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items() if item is not None}
    return [whole(item) for item in value if item is not None] if isinstance(value, list) else value


def everything(model, optimizer):
    state = {name: optimizer.state[p] for name, p in model.named_parameters() if p in optimizer.state}
    return dict(full_state_dict(model, rank0_only=False)), whole(state)


def same(first, second):
    assert_close(first, second, rtol=0, atol=0)


def train(model, optimizer, steps=2, width=6, dtype=torch.float32):
    def closure():
        optimizer.zero_grad()
        loss = loss_of(model(x))
        loss.backward()
        return loss

    for _ in range(steps):
        x = batch(width=width).to(dtype)
        optimizer.step(closure)


def build_tree(tree, options, seed, meta=False):
    torch.manual_seed(seed)
    with torch.device("meta" if meta else "cpu"):
        model = tree.build()
    for name in (*tree.units(), "") if options is not None else ():
        fully_shard(model.get_submodule(name), **options)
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
        self.calls = 0

    def forward(self, x):
        self.calls += dist.get_rank() + 1
        x = x * self.scale + random.random() + numpy.random.rand() + self.calls / 100
        return self.own(nn.functional.dropout(self.norm(self.stack(x)), 0.3))

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, state):
        self.calls = state


def hybrid(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    fully_shard(model, policy={Block}, mesh=mesh)


def experts_on_pairs(model):
    fully_shard(model.own, process_group=dist.new_subgroups(2)[0])
    fully_shard(model, policy={Block})


WAYS = {
    "blocks": (2, lambda model: fully_shard(model, policy={Block}, ignored_modules=[model.own])),
    "flat": (3, lambda model: fully_shard(model, policy={Block}, flatten_parameters=True)),
    "mixed": (
        2,
        lambda model: fully_shard(model, mixed_precision=MixedPrecision(param_dtype=torch.bfloat16)),
    ),
    "local": (2, lambda m: replicate(m, post_local_sgd=PostLocalSGD(start_step=1, gradient_allreduce=False))),
    "hybrid": (4, hybrid),
    "subgroups": (4, experts_on_pairs),
    "plain": (2, lambda model: None),
}
OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "fused": lambda params: torch.optim.Adam(params, fused=True),
    "nadam": torch.optim.NAdam,
    "adafactor": torch.optim.Adafactor,
    "sgd": lambda params: torch.optim.SGD(params, lr=0.1, momentum=0.9),
    "lbfgs": lambda params: torch.optim.LBFGS(params, lr=0.05, max_iter=2),
}


def resume(path, way, kind):
    def start(seed):
        torch.manual_seed(seed)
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
    model, optimizer = start(2)
    load_checkpoint(path, model, optimizer)
    train(model, optimizer)
    same(everything(model, optimizer), expected)


@pytest.mark.parametrize("way", WAYS)
def test_a_resumed_run_continues_bit_for_bit(ranks, tmp_path, way):
    ranks(resume, tmp_path / "run", way, "adamw", world=WAYS[way][0])


@pytest.mark.parametrize("kind", list(OPTIMIZERS)[1:])
def test_every_kind_of_optimizer_state_resumes(ranks, tmp_path, kind):
    ranks(resume, tmp_path / "run", "flat", kind)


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
        with pytest.warns(
            UserWarning, match="size 2 .* at 3.*random state and rank_extra.*own.weight"
        ) as seen:
            result = load_checkpoint(tmp_path / "run", model)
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
        load_checkpoint(tmp_path / "run", sharded, resumed)
        return everything(model, optimizer), everything(sharded, resumed)

    (first, loaded), (second, _) = wire(run)
    assert not torch.equal(first[0]["head.bias"], second[0]["head.bias"])
    same(loaded, first)


def test_extras_come_back_as_they_were(wire, tmp_path):
    def run():
        model = fully_shard(Stack(1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        schedulers = torch.optim.lr_scheduler
        extra = {
            "milestones": schedulers.MultiStepLR(optimizer, [2, 2, 5]).state_dict(),
            "plateau": schedulers.ReduceLROnPlateau(optimizer).state_dict(),
            "scaler": torch.amp.GradScaler("cpu").state_dict(),
            3: OrderedDict({(1, "a"): {b"\xff", None}, "tensor": 2**80, "rank": dist.get_rank()}),
            "others": [
                Counter("aab"),
                range(3),
                1j,
                torch.Size([2]),
                torch.half,
                numpy.float32(2),
                "\ud800é",
            ],
        }
        own = {0: torch.arange(6.0).view(2, 3).t() * dist.get_rank(), 1: numpy.eye(2), 2: torch.zeros(0, 2)}
        own[3] = torch.ones(2, dtype=torch.complex128).mul(1j).conj()
        own[4] = torch.eye(2).to_sparse()
        save_checkpoint(tmp_path / "run", model, extra=extra, rank_extra=own)
        result = load_checkpoint(tmp_path / "run", model)
        same(result.rank_extra, own)
        extra[3]["rank"] = 0
        assert result.extra == extra
        assert list(map(type, result.extra["others"])) == list(map(type, extra["others"]))
        assert type(result.extra["milestones"]["milestones"]) is Counter

    wire(run)


def test_several_optimizers_keep_their_groups_and_absent_state(wire, tmp_path):
    def run():
        def start(lr, order):
            model = Stack(1)
            model.unused = nn.Parameter(torch.zeros(3))
            fully_shard(model)
            matrices, rest = (
                [p for p in model.parameters() if (p.ndim == 2) == flag] for flag in (True, False)
            )
            groups = [{"params": rest[:2][::order], "lr": 2 * lr}, {"params": rest[2:], "betas": (lr, 0.9)}]
            return model, {
                "muon": torch.optim.Muon(matrices, lr=lr),
                "adam": torch.optim.AdamW(groups[::order]),
            }

        model, optimizers = start(0.01, 1)
        loss_of(model(batch())).backward()
        for optimizer in optimizers.values():
            optimizer.step()
        save_checkpoint(tmp_path / "run", model, optimizers)
        other, resumed = start(0.5, -1)
        resumed["adam"].register_step_pre_hook(lambda *_: pytest.fail("A load must take no step."))
        load_checkpoint(tmp_path / "run", other, resumed)
        for name, optimizer in optimizers.items():
            same(everything(other, resumed[name]), everything(model, optimizer))
        assert other.unused not in resumed["adam"].state
        groups = resumed["adam"].param_groups
        assert (groups[0]["betas"], groups[1]["lr"]) == ((0.01, 0.9), 0.02)

    wire(run)


def test_optimizer_state_keeps_its_own_dtype_and_follows_a_cast_parameter(tmp_path):
    model = nn.Linear(6, 6).bfloat16()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, dtype=torch.bfloat16)
    optimizer.state[model.bias].update(master=torch.full((6,), 1.0001), mode="slow")
    save_checkpoint(tmp_path / "run", model, optimizer)
    for dtype in (torch.bfloat16, torch.float64):
        other = nn.Linear(6, 6).to(dtype)
        resumed = torch.optim.Adam(other.parameters())
        load_checkpoint(tmp_path / "run", other, resumed)
        state = resumed.state[other.bias]
        same(state["master"], torch.full((6,), 1.0001))
        assert (state["exp_avg"].dtype, state["mode"]) == (dtype, "slow")


def test_trainable_only_saves_an_adapter_without_its_base(wire, tmp_path):
    def run():
        def make(seed):
            torch.manual_seed(seed)
            model = Stack(1).requires_grad_(False)
            model.head.requires_grad_(True)
            return fully_shard(model)

        model, other = make(0), make(1)
        adapter, base = full_state_dict(model, rank0_only=False, trainable_only=True), copy.deepcopy(other)
        assert list(adapter) == ["head.weight", "head.bias"]
        save_checkpoint(tmp_path / "run", model, trainable_only=True)
        assert load_checkpoint(tmp_path / "run", other).missing_keys == []
        same(
            dict(full_state_dict(other, rank0_only=False)), full_state_dict(base, rank0_only=False) | adapter
        )

    wire(run)
    assert list(Checkpoint(tmp_path / "run").first.tensors) == ["model/head.weight", "model/head.bias"]


def test_names_carry_no_trace_of_compilation_or_recomputation(wire, tmp_path):
    def run():
        model = Stack(3)
        model.blocks[0] = checkpoint_wrapper(model.blocks[0])
        checkpoint_module(model.blocks[1])
        fully_shard(model, policy={Block})
        optimizer = torch.optim.Adam(model.parameters())
        train(model, optimizer)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            model.blocks[2] = torch.compile(model.blocks[2], backend="eager")
            wrapped = torch.compile(model, backend="eager")
        save_checkpoint(tmp_path / "run", wrapped, optimizer)
        plain = Stack(3)
        resumed = torch.optim.Adam(plain.parameters())
        load_checkpoint(tmp_path / "run", plain, resumed)
        same(full_state_dict(wrapped, rank0_only=False), plain.state_dict())
        assert len(resumed.state) == len(optimizer.state)
        nn.init.zeros_(plain.blocks[2].up.bias)
        save_checkpoint(tmp_path / "run", plain, resumed)
        load_checkpoint(tmp_path / "run", wrapped, optimizer)
        same(full_state_dict(wrapped, rank0_only=False), plain.state_dict())

    wire(run)


def test_a_load_takes_the_place_of_initialisation(ranks, tmp_path):
    def run():
        torch.manual_seed(0)
        source = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6))
        source.register_buffer("mask", torch.ones(2, dtype=torch.bool))
        save_checkpoint(tmp_path / "run", source)
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6))
            model.register_buffer("mask", torch.ones(2, dtype=torch.bool))
        filled = []
        fully_shard(model, param_init_fn=lambda module: (filled.append(module), module.reset_parameters()))
        with pytest.raises(CheckpointError, match=r"Missing keys: 2\.weight, 2\.bias"):
            load_checkpoint(tmp_path / "run", model)
        assert load_checkpoint(tmp_path / "run", model, strict=False).missing_keys == ["2.weight", "2.bias"]
        assert filled == []
        state = full_state_dict(model, rank0_only=False)
        assert filled == [model[2]]
        same({key: state[key] for key in source.state_dict()}, source.state_dict())

    ranks(run)


def test_one_rank_can_load_a_plain_model_alone(wire, tmp_path):
    def run():
        model = fully_shard(Stack(1))
        save_checkpoint(tmp_path / "run", model)
        expected = full_state_dict(model)
        if dist.get_rank() == 0:
            plain = Stack(1)
            load_checkpoint(tmp_path / "run", plain)
            same(plain.state_dict(), expected)

    wire(run)
