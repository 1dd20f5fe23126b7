"""Quantized weights and 8-bit state on the host."""

import pytest
import torch
from quantized.layers import adapted
from quantized.test_optimizers import by_layer, started, train
from support.models import backward
from support.ranks import on_ranks
from torch.testing import assert_close

from composable_fsdp import CPUOffload, full_state_dict, load_checkpoint, offloaded, save_checkpoint
from composable_fsdp._offload.bundles import tensors_of
from composable_fsdp._torch.tensors import is_dense

pytestmark = pytest.mark.transports("simulated")


def with_state_on_the_host(model):
    return by_layer(model, cpu_offload=CPUOffload(offload_params=False, offload_optimizer=True))


def assert_on_host(optimizer):
    """All but the tables of codes, which parameters share."""
    plain = [tensor for tensor in tensors_of(optimizer.state) if is_dense(tensor) and tensor.numel() > 256]
    assert any(tensor.element_size() == 1 for tensor in plain) and all(tensor.is_cpu for tensor in plain)


@pytest.mark.parametrize("name", ["bnb adamw", "ao 8"])
@on_ranks
def test_offloaded_state_gives_the_same_bits_and_resumes(name, tmp_path):
    want = train(*started(name), range(5), spread=True)
    model, optimizer = started(name, with_state_on_the_host)
    train(model, optimizer, range(3), spread=True)
    assert_on_host(optimizer)
    save_checkpoint(tmp_path / "saved", model, optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    load_checkpoint(tmp_path / "saved", *(resumed := started(name, with_state_on_the_host)))
    assert_on_host(resumed[1])
    for trainer in ((model, optimizer), resumed):
        assert_close(train(*trainer, range(3, 5), spread=True), want, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["bnb adamw", "ao 8"])
@on_ranks
def test_quantized_state_sleeps_and_is_saved_meanwhile(name, tmp_path):
    want = train(*started(name), range(4), spread=True)
    train(*(trainer := started(name)), range(2), spread=True)
    with offloaded(*trainer):
        assert_on_host(trainer[1])
        save_checkpoint(tmp_path / "saved", *trainer)
    load_checkpoint(tmp_path / "saved", *(resumed := started(name)))
    for each in (trainer, resumed):
        assert_close(train(*each, range(2, 4), spread=True), want, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["nf4", "torchao int8"])
@on_ranks
def test_quantized_weights_sleep_and_are_exported_meanwhile(kind):
    def gradient():
        torch.manual_seed(1)
        model.zero_grad()
        backward(model)
        return model[0].weight.grad.full_tensor()

    torch.manual_seed(0)
    model = by_layer(adapted(kind, depth=1))
    want, state = gradient(), full_state_dict(model, rank0_only=False)
    with offloaded(model):
        assert all(param.is_cpu for param in model.parameters())
        found = full_state_dict(model, rank0_only=False)
    assert_close(*([t for t in tensors_of(each) if is_dense(t)] for each in (found, state)), rtol=0, atol=0)
    assert_close(gradient(), want, rtol=0, atol=0)
