"""Gives a model's copy the weights and the temporaries that it would have with LoRA and quantized layers.

They are those of PEFT's LoRA on all linear layers, and of bitsandbytes, neither of which is needed here.
"""

import functools
import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ShardingError
from .meter import META

QUANTIZATIONS = "nf4", "fp4", "int8"
_TABLE_BYTES = 1152
"""The two tables of values and the offset that each 4-bit weight has, with their padding."""


def quantized_bytes(kind: str, outputs: int, inputs: int) -> int:
    """4-bit weights have a byte of scale for 64 elements, and a float for 256 of those."""
    numel = outputs * inputs
    if kind == "int8":
        return numel + 4 * outputs
    scales = math.ceil(numel / 64)
    return math.ceil(numel / 2) + scales + 4 * math.ceil(scales / 256) + _TABLE_BYTES


class _Dequantizing(torch.autograd.Function):
    """Each direction makes the whole matrix for one product. The input is not kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, codes: Tensor, shape: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(codes)
        ctx.shape = shape
        return nn.functional.linear(x, codes.new_empty(shape, dtype=x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad @ ctx.saved_tensors[0].new_empty(ctx.shape, dtype=grad.dtype), None, None


def _quantized_forward(layer: Any, shape: tuple[int, int], x: Tensor) -> Tensor:
    result: Tensor = _Dequantizing.apply(x, layer.weight, shape)  # type: ignore[no-untyped-call]
    return result if layer.bias is None else result + layer.bias


def _adapted_forward(layer: Any, base: Any, x: Tensor) -> Tensor:
    result: Tensor = base(x)
    change = nn.functional.linear(nn.functional.linear(x.to(layer.lora_A.dtype), layer.lora_A), layer.lora_B)
    return result + (change * 2.0).to(result.dtype)


def _linear_layers(model: nn.Module) -> dict[nn.Module, tuple[int, int]]:
    """With their outputs and inputs. The head of a Hugging Face model is left alone, as is a tied weight."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    uses = Counter(id(param) for module in model.modules() for param in module.parameters(recurse=False))
    found: dict[nn.Module, tuple[int, int]] = {}
    module: Any
    for module in model.modules():
        is_transposed = type(module).__name__ == "Conv1D"  # GPT-2's linear layer
        if (
            (type(module) is nn.Linear or is_transposed)
            and module is not head
            and uses[id(module.weight)] == 1
        ):
            rows, columns = module.weight.shape
            found[module] = (columns, rows) if is_transposed else (rows, columns)
    return found


def adapt(model: nn.Module, lora_rank: int | None, quantize: str | None) -> list[str]:
    """Returns notes on what was assumed."""
    if not (layers := _linear_layers(model)):
        raise ShardingError("lora_rank and quantize need Linear layers, and it has none.")
    if lora_rank:
        model.requires_grad_(False)
    delicate = set(
        getattr(model, "_keep_in_fp32_modules", None) or ()
    )  # which transformers does not quantize
    kept = {module for name, module in model.named_modules() if delicate.intersection(name.split("."))}
    layer: Any
    for layer, shape in layers.items():
        if quantize and layer not in kept:
            codes = torch.empty(quantized_bytes(quantize, *shape), dtype=torch.uint8, device=META)
            layer.weight = nn.Parameter(codes, requires_grad=False)
            layer.forward = functools.partial(_quantized_forward, layer, shape)
        if lora_rank:
            layer.lora_A = nn.Parameter(torch.empty(lora_rank, shape[1], dtype=torch.float32, device=META))
            layer.lora_B = nn.Parameter(torch.empty(shape[0], lora_rank, dtype=torch.float32, device=META))
            layer.forward = functools.partial(_adapted_forward, layer, layer.forward)
    trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
    notes = [f"LoRA is on {len(layers)} linear layers, in float32, and trains {trained:,} parameters."]
    how = "quantized" if quantize == "int8" else "quantized, and their scales too"
    quantized = (
        f"{len(layers.keys() - kept)} linear layers are {how}. A unit's parameters count each of their bytes."
    )
    return [*notes * bool(lora_rank), *[quantized] * bool(quantize)]
