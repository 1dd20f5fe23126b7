"""Converts between a sharded quantized weight, a vector of bytes, and its library's state dict entries.

`save_checkpoint` writes the vector, with a description. Full state dicts and safetensors have the entries.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._checkpoint.reader import Saved
from .._errors import CheckpointError
from .._tensor.sharded import sharded_packing
from .packing import Packing, is_from_bitsandbytes, misfit_text, same_meaning

_SCALES, _FORMAT = "SCB", "weight_format"
"""What bitsandbytes' 8-bit layer has beside its weight."""


def entries_of(key: str, value: Any, full: Any) -> dict[str, Any]:
    """What a plain model's state dict has for the model's `value`, from the `full` that was gathered."""
    if (packing := sharded_packing(value)) is None:
        return {key: full}
    weight: Any = packing.assemble(full, apart=True)
    if is_from_bitsandbytes(weight, "Params4bit"):
        scales = weight.quant_state.as_dict(packed=True)
        return {key: weight.data, **{f"{key}.{name}": tensor for name, tensor in scales.items()}}
    if is_from_bitsandbytes(weight, "Int8Params"):
        in_rows = torch.tensor(0, dtype=torch.uint8, device="cpu")
        return {key: weight.data, _beside(key, _SCALES): weight.SCB, _beside(key, _FORMAT): in_rows}
    return {key: weight}


def _beside(key: str, name: str) -> str:
    return ".".join([*key.split(".")[:-1], name])


def keys_beside(key: str, state: Mapping[str, Any]) -> list[str]:
    """The keys of a quantized weight's scales and settings."""
    known = _beside(key, _SCALES), _beside(key, _FORMAT)
    return [other for other in state if other in known or other.startswith(f"{key}.")]


def take_vector(key: str, packing: Packing, state: dict[str, Any]) -> Tensor:
    """Takes a weight's entries out of `state`. Raises if they are not quantized as `packing` says."""
    entries = {name: state.pop(name) for name in (key, *keys_beside(key, state))}
    found = {name: value.full() if isinstance(value, Saved) else value for name, value in entries.items()}
    weight = found.pop(key)
    if found and packing.kind == "Params4bit" and any(".quant_state." in name for name in found):
        from bitsandbytes.nn import Params4bit

        weight = Params4bit.from_prequantized(weight, found, device=weight.device)
    elif packing.kind == "Int8Params" and (scales := found.get(_beside(key, _SCALES))) is not None:
        from bitsandbytes.nn import Int8Params

        weight = Int8Params(weight, requires_grad=False, SCB=scales)
    if (vector := packing.pack(weight) if isinstance(weight, Tensor) else None) is None:
        offered = Packing.of(weight) if isinstance(weight, Tensor) else None
        raise misfit(key, offered and offered.description(), packing)
    return vector


def require_fit(key: str, description: Any, packing: Packing | None) -> None:
    if packing is None or not same_meaning(description, packing.description()):
        raise misfit(key, description, packing)


def misfit(key: str, description: Any, packing: Packing | None) -> CheckpointError:
    return CheckpointError(misfit_text(key, description, packing.description() if packing else None))
