"""What a checkpoint carries besides weights, and what it can be loaded into."""

import copy
import warnings
from collections import Counter, OrderedDict

import numpy
import pytest
import torch
import torch.distributed as dist
from checkpoint.helpers import Transposing, everything, same, train
from support.models import Block, Stack, batch, loss_of
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from composable_fsdp import (
    CheckpointError,
    checkpoint_module,
    full_state_dict,
    fully_shard,
    load_checkpoint,
    save_checkpoint,
)
from composable_fsdp._checkpoint.reader import Checkpoint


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
        own[4] = torch.eye(2, device="cpu").to_sparse()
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


def test_a_modules_own_way_of_saving_is_followed(ranks, tmp_path):
    def run():
        torch.manual_seed(0)
        model, other = Transposing(3, 5), fully_shard(Transposing(3, 5))
        expected = copy.deepcopy(model.state_dict())
        save_checkpoint(tmp_path / "run", fully_shard(model))
        load_checkpoint(tmp_path / "run", other)
        same(full_state_dict(other, rank0_only=False), expected)

    ranks(run)


def test_a_model_and_its_moving_average_are_saved_together(ranks, tmp_path):
    def run():
        def both():
            model = fully_shard(Stack(1), policy={Block})
            return nn.ModuleDict({"model": model, "average": copy.deepcopy(model).double()})

        saved, loaded = both(), both()
        save_checkpoint(tmp_path / "run", saved)
        load_checkpoint(tmp_path / "run", loaded)
        x = batch().double()
        with torch.no_grad():
            same(loaded["average"](x), saved["average"](x))

    ranks(run)
