"""A model that leaves the device and comes back, as in each step of reinforcement learning."""

import functools
import gc

import pytest
import torch
from support.adapter import by_blocks
from support.device import here
from support.models import Flow, Stack, backward, batch, by_block, by_name, linear, loss_of
from support.parallel import ParallelTwins
from support.ranks import on_accelerators
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

from composable_fsdp import (
    MixedPrecision,
    ShardingError,
    ShardingStrategy,
    full_state_dict,
    load_checkpoint,
    no_sync,
    replicate,
    save_checkpoint,
)
from composable_fsdp.testing import Twins, whole


@pytest.fixture(autouse=True)
def _as_meshes_need_it(monkeypatch):
    """A mesh names only the type of its devices, so the adapter and DTensors compute on the current one."""
    monkeypatch.setenv("TEST_ON_CURRENT_DEVICE", "1")


ON_THE_DEVICE = {
    "sharded": by_block(),
    "cached, zero-2, mixed": by_block(
        weight_cache="1GiB",
        strategy=ShardingStrategy.SHARD_GRAD_OP,
        mixed_precision=MixedPrecision(torch.float64),
    ),
    "no shard": by_block(strategy=ShardingStrategy.NO_SHARD),
    "replicate": replicate,
    "adapter": by_blocks(mp_policy=MixedPrecisionPolicy(torch.float64)),
}
OFFLOADED = {
    "offload": by_block(cpu_offload=True),
    "adapter's offload": by_blocks(offload_policy=CPUOffloadPolicy()),
}
WAYS = ON_THE_DEVICE | OFFLOADED


def held():
    gc.collect()
    module = torch.get_device_module(here())
    module.synchronize(here())
    return module.memory_allocated(here())


def size_of(model):
    return sum(param.nbytes for param in model.parameters())


@pytest.mark.parametrize("way", ON_THE_DEVICE)
@on_accelerators
def test_a_model_on_the_host_holds_no_device_memory_and_can_be_saved_and_loaded(way, tmp_path):
    build = functools.partial(Stack, hidden=1024)
    twins = Twins(build, WAYS[way], functools.partial(torch.optim.SGD, lr=0.01))
    twins.train(backward, steps=2)
    twins.run(backward)
    with torch.no_grad():
        twins.model(batch())  # What it leaves gathered must go too.
    want = {key: value.cpu() for key, value in twins.reference.state_dict().items()}
    twins.model.cpu()
    away = held()
    torch.testing.assert_close(full_state_dict(twins.model, rank0_only=False), want)
    torch.testing.assert_close(whole(twins.model.stem.weight.detach()[0]), want["stem.weight"][0])
    assert twins.model.state_dict().keys() == want.keys()
    save_checkpoint(tmp_path / "away", twins.model)
    torch.nn.init.zeros_(twins.model.stem.weight)
    load_checkpoint(tmp_path / "away", twins.model)
    assert all(param.is_cpu and param.grad.is_cpu for param in twins.model.parameters())

    twins.model.to(here())
    twins.run(backward)
    twins.step()
    twins.assert_same()
    size = size_of(twins.model)
    twins.model = twins.optimizers = None
    assert away - held() < size / 20


def by_data(model, device):
    for param in model.parameters():
        param.data = param.data.to(device, non_blocking=True)
        param.grad = param.grad.to(device, non_blocking=True)


@pytest.mark.parametrize("way", WAYS)
@on_accelerators
def test_weights_and_gradients_go_and_come_back_without_blocking(way):
    twins = Twins(Stack, WAYS[way])
    for move in (functools.partial(torch.nn.Module.to, non_blocking=True), by_data):
        twins.run(backward)
        for device in ("cpu", here(), "cpu", here()):
            move(twins.model, device)
        twins.run(backward)
        twins.step()
        twins.assert_same()


@pytest.mark.parametrize("way", ["sharded", "offload"])
@on_accelerators
def test_gradients_from_under_no_sync_move_along(way):
    def work(model, rank):
        if model is twins.reference:
            return [backward(model) for _ in range(4)]
        backward(model)
        with no_sync(model):
            for _ in range(2):
                backward(model)
                model.to("cpu", non_blocking=True).to(here())
        return backward(model)

    twins = Twins(Stack, WAYS[way])
    twins.train(work, steps=2)


@on_accelerators
def test_two_models_take_turns_on_the_device():
    both = [Twins(Stack, by_block(weight_cache="1GiB")) for _ in range(2)]
    for _ in range(2):
        for running, resting in (both, reversed(both)):
            running.train(backward, steps=3)
            running.model.cpu()  # The recorded order expects it to run again.
            resting.train(backward, steps=1)
            running.model.to(here())


@on_accelerators(world=4)
def test_a_tensor_parallel_model_gives_its_state_from_the_host():
    twins = ParallelTwins()
    twins.model.to("cpu", non_blocking=True)
    torch.testing.assert_close(full_state_dict(twins.model, rank0_only=False), twins.reference.state_dict())
    twins.model.to(here())
    twins.train(steps=1)


@on_accelerators
def test_a_move_before_the_backward_is_refused():
    model = by_name("first", "second")(
        Flow(lambda m, x: m.second(m.first(x)), first=linear(), second=linear())
    )
    loss = loss_of(model(batch()))
    model.cpu().to(here())
    with pytest.raises(ShardingError, match="second was cast or moved between a forward and its backward"):
        loss.backward()
