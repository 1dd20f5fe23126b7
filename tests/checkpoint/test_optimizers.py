"""Optimizer state that is not simply cut as its parameter is."""

import warnings

import pytest
import torch
import torch.distributed as dist
from checkpoint.helpers import everything, same, train
from support.models import Flow, Stack, linear
from torch import nn

from composable_fsdp import PostLocalSGD, fully_shard, load_checkpoint, replicate, save_checkpoint


def test_state_made_from_local_parts_stays_plain_even_in_the_shape_of_its_parameter(wire, tmp_path):
    def start():
        model = fully_shard(nn.Linear(6, 1, bias=False))
        return model, torch.optim.SGD(model.parameters())

    def run():
        model, optimizer = start()
        train(model, optimizer)
        optimizer.state[model.weight]["own"] = own = model.weight.to_local() + 1
        save_checkpoint(tmp_path / "run", model, optimizer)
        model, optimizer = start()
        load_checkpoint(tmp_path / "run", model, optimizer)
        train(model, optimizer)
        assert type(optimizer.state[model.weight]["own"]) is torch.Tensor
        same(optimizer.state[model.weight]["own"], own)

    wire(run)
    with pytest.warns(UserWarning, match="values of optimizers/optimizer/weight/own"):
        load_checkpoint(tmp_path / "run", *start(), strict=False)


def test_state_from_before_sharding_is_saved_and_loaded_in_shards(wire, tmp_path):
    def run():
        model = Stack(1)
        optimizer = torch.optim.Adagrad(model.parameters(), initial_accumulator_value=2)
        save_checkpoint(tmp_path / "run", fully_shard(model), optimizer)
        resumed = torch.optim.Adagrad(model.parameters())
        load_checkpoint(tmp_path / "run", model, resumed)
        same(resumed.state[model.head.bias]["sum"].to_local(), torch.full((3,), 2.0))

    wire(run)


def test_a_fused_optimizer_takes_over_a_plain_scalars_state(wire, tmp_path):
    def run():
        def start():
            torch.manual_seed(0)
            model = Flow(
                lambda m, x: m.layer(x) * m.scale, layer=linear(), scale=nn.Parameter(torch.ones(()))
            )
            return model, torch.optim.Adam(model.parameters(), lr=0.1, fused=True)

        plain, optimizer = start()
        train(plain, optimizer)
        save_checkpoint(tmp_path / "run", plain, optimizer)
        train(plain, optimizer)
        model, resumed = start()
        load_checkpoint(tmp_path / "run", fully_shard(model), resumed)
        train(model, resumed)
        torch.testing.assert_close(everything(model, resumed), everything(plain, optimizer))

    wire(run)


def test_a_scheduler_still_steers_a_wrapped_optimizer_after_a_load(wire, tmp_path):
    def run():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
            from torch.distributed.optim import PostLocalSGDOptimizer

        def start():
            local = PostLocalSGD(start_step=0, gradient_allreduce=False)
            model = replicate(Stack(1), post_local_sgd=local)
            inner = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
            return model, PostLocalSGDOptimizer(inner, PeriodicModelAverager(period=3))

        def go_on(model, optimizer):
            optimizer.param_groups[0]["lr"] /= 2
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.randn(4, 6)).square().mean().backward()
                optimizer.step()
            return everything(model, optimizer)

        model, optimizer = start()
        torch.manual_seed(dist.get_rank())
        go_on(model, optimizer)
        save_checkpoint(tmp_path / "run", model, optimizer)
        expected, resumed = go_on(model, optimizer), start()
        load_checkpoint(tmp_path / "run", *resumed)
        same(go_on(*resumed), expected)

    wire(run)


@pytest.mark.parametrize("shard", [fully_shard, replicate])
def test_ranks_that_come_to_share_a_module_get_the_state_of_the_first_of_them(wire, tmp_path, shard):
    def run():
        def start(paired):
            torch.manual_seed(dist.get_rank())
            model = nn.Sequential(linear(), linear())
            if paired:
                shard(model[1], process_group=dist.new_subgroups(2)[0])
            fully_shard(model, ignored_modules=[] if paired else [model[1]], sync_module_states=True)
            return model, torch.optim.Adam(model.parameters())

        saved, paired = start(paired=False), start(paired=True)
        train(*saved)
        save_checkpoint(tmp_path / "run", *saved)
        with pytest.warns(UserWarning, match=r"now share them.*values of 1\.weight, 1\.bias"):
            load_checkpoint(tmp_path / "run", *paired, strict=False)
        save_checkpoint(tmp_path / "run", *paired)
        load_checkpoint(tmp_path / "run", *paired)
        return everything(*saved), everything(*paired)

    saved, loaded = zip(*wire(run, world=4), strict=True)
    assert not torch.equal(saved[2][0]["1.bias"], saved[3][0]["1.bias"])
    same(loaded, (saved[0], saved[0], saved[2], saved[2]))


def test_state_loaded_in_inference_mode_can_be_trained(tmp_path):
    model = fully_shard(Stack(1))
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer)
    save_checkpoint(tmp_path / "run", model, optimizer)
    train(model, optimizer)
    expected = everything(model, optimizer)
    with torch.inference_mode():
        load_checkpoint(tmp_path / "run", model, optimizer)
    train(model, optimizer)
    same(everything(model, optimizer), expected)
