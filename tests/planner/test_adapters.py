"""LoRA, quantized layers, low-bit optimizers and the largest batch. tests/quantized has real runs."""

import pytest
import torch
from planner.test_planning import DEPTH, WIDTH, layers, stack
from torch import nn

from composable_fsdp import ShardingError, plan


def test_lora_trains_only_its_adapters():
    result, adapters = layers(lora_rank=8), DEPTH * 2 * 8 * WIDTH * 4 // 4
    assert result.memory.parameters == layers().memory.parameters + adapters
    assert (result.memory.gradients, result.memory.optimizer) == (adapters, 2 * adapters)
    assert "LoRA of rank 8" in result.table()


@pytest.mark.parametrize(("name", "bits"), [("nf4", 4.127), (" FP4", 4.127), ("int8", 8)])
def test_quantized_layers_take_their_bits_and_no_gradients(name, bits):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4096, 4096, bias=False), nn.LayerNorm(4096))
    result = plan(model, world_size=2, quantize=name, example_inputs=torch.empty(1, 4096, device="meta"))
    assert result.memory.parameters == pytest.approx(4096**2 * bits / 8 / 2, rel=0.005)
    assert result.memory.gradients == 4096 * 4
    assert result.memory.activations > 4096**2 * 4  # The matrix is made for each product.
    assert model[0].weight.shape == (4096, 4096) and model[0].weight.requires_grad


@pytest.mark.parametrize(("name", "share"), [("adamw-8bit", 260 / 1024), ("adamw-4bit", 68 / 512)])
def test_low_bit_optimizers_keep_codes_and_scales(name, share):
    assert layers(optimizer=name).memory.optimizer == share * layers().memory.optimizer


def test_layers_that_a_model_keeps_in_float32_are_not_quantized():
    model = nn.ModuleDict({"wi": nn.Linear(64, 64), "wo": nn.Linear(64, 64)})
    model._keep_in_fp32_modules = ["wo"]
    assert any(note.startswith("1 linear") for note in plan(model, world_size=2, quantize="nf4").notes)


@pytest.mark.slow
def test_the_largest_batch_fits_and_the_next_does_not():
    limit = stack(rows=700).peak_bytes
    assert stack(rows=4).largest_batch(limit) == stack(rows=2000).largest_batch(limit) == 700
    assert "The largest batch that fits is 700 " in stack(rows=700).table(limit)
    assert stack(rows=4).largest_batch(1000) == 0


def test_there_is_no_largest_batch_without_inputs_that_can_grow():
    assert layers().largest_batch("1GB") is None
    fixed = stack(rows=4, loss_fn=lambda output: (output * torch.ones(4, 1)).sum())
    assert fixed.to_dict("1GB")["largest_batch"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_rank": 0}, "lora_rank must be"),
        ({"quantize": "gptq"}, "quantize must be one of nf4, fp4, int8"),
        ({"quantize": "nf4", "tensor_parallel": 2}, "can't have tensor parallelism"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ShardingError, match=message):
        layers(**options)
    with pytest.raises(ShardingError, match="need Linear layers"):
        plan(nn.LayerNorm(4), world_size=2, lora_rank=4)
