"""Streams a model's weights with its adapters merged. PEFT merges them, in a plain copy of each layer."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from .._api import arguments
from .._checkpoint.group import CheckpointGroup
from .._checkpoint.model import plain_name
from .._checkpoint.streaming import entries_to_gather, full_tensors
from .._errors import ShardingError
from .._quantized.packing import Packing
from .._tensor.sharded import sharded_packing
from .._torch.modules import buffers_of, parameters_of, submodules_of
from ._support import has_adapters


def iter_full_state(
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
    trainable_only: bool = False,
    rank0_only: bool = False,
) -> Iterator[tuple[str, Tensor]]:
    """As `composable_fsdp.iter_full_state`, with the active adapters merged and under the base model's names.

    The model stays as it is. An adapted layer is gathered and merged in its stored dtype, and then cast.
    `trainable_only` gives what training can change: the adapted layers, and other trainable parameters.
    """
    group, base = CheckpointGroup(model, "iter_full_state", only_reading=True), _base_of(model)
    state, _ = entries_to_gather(
        group, base, rank0_only=rank0_only, trainable_only=trainable_only, dtype=dtype, device=device
    )
    tensors = {key: value for key, value in state.values.items() if isinstance(value, Tensor)}
    if quantized := [key for key, value in tensors.items() if sharded_packing(value) or Packing.of(value)]:
        raise ShardingError(
            f"{quantized[0]} is quantized, so merging would round the adapters away. Stream them by "
            "themselves, with composable_fsdp.iter_full_state(model, trainable_only=True)."
        )
    layers = dict(adapted_layers(base, ""))
    runs = []
    for name, keys in itertools.groupby(tensors, lambda key: layer_around(key, layers) or key):
        values = _tensors_in(layers[name]) if name in layers else [tensors[key] for key in keys]
        if not trainable_only or name in layers or values[0].requires_grad:
            runs.append((name, values))
    wanted = [(value, None if name in layers else dtype) for name, values in runs for value in values]
    takes, target = full_tensors(group, wanted, None), arguments.device_of(device)

    def entries() -> Iterator[tuple[str, Tensor]]:
        for name, values in runs:
            own = list(itertools.islice(takes, len(values)))
            if group.rank and rank0_only:
                continue
            found = {id(value): take() for value, take in zip(values, own, strict=True)}
            plain = (
                merged_layer(name, layers[name], found) if name in layers else {name: found[id(values[0])]}
            )
            for key, full in plain.items():
                yield key, full.to(target, dtype if full.is_floating_point() else None)
        next(takes, None)

    return entries()


def _base_of(model: Any) -> nn.Module:
    model = getattr(model, "_orig_mod", model)
    if not has_adapters(model):
        raise ShardingError(f"This takes a model with PEFT adapters, and {type(model).__name__} has none.")
    if any(config.is_prompt_learning or config.is_adaption_prompt for config in model.peft_config.values()):
        raise ShardingError("A learned prompt is no change to the weights, so it can't be merged.")
    base: nn.Module = model.get_base_model() if hasattr(model, "get_base_model") else model
    return base


def adapted_layers(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    for name, child in submodules_of(module).items():
        if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
            yield plain_name(path + name), child  # type: ignore[misc,unused-ignore]
        elif child is not None:
            yield from adapted_layers(child, f"{path}{name}.")


def layer_around(key: str, layers: Mapping[str, nn.Module]) -> str | None:
    prefixes = itertools.accumulate(key.split("."), "{}.{}".format)
    return next((prefix for prefix in prefixes if prefix in layers), None)


def _tensors_in(layer: nn.Module) -> list[Tensor]:
    return [*layer.parameters(), *layer.buffers()]


def _plain_copy(module: nn.Module, found: Mapping[int, Tensor]) -> Any:
    """With the gathered tensors, none of the hooks, and lists and dicts of its own for a merge to change."""
    duplicate = copy.copy(module)
    containers = {name: value for name, value in vars(module).items() if isinstance(value, dict | list | set)}
    vars(duplicate).update(
        {name: type(value)() if "_hooks" in name else copy.copy(value) for name, value in containers.items()}
    )
    for name, param in parameters_of(module).items():
        parameters_of(duplicate)[name] = (
            None if param is None else nn.Parameter(found[id(param)], requires_grad=False)
        )
    for name, buffer in buffers_of(module).items():
        buffers_of(duplicate)[name] = None if buffer is None else found[id(buffer)]
    for name, child in submodules_of(module).items():
        submodules_of(duplicate)[name] = None if child is None else _plain_copy(child, found)
    return duplicate


@torch.no_grad()
def merged_layer(name: str, layer: Any, found: Mapping[int, Tensor]) -> dict[str, Tensor]:
    duplicate, merges = (
        _plain_copy(layer, found),
        not (layer.disable_adapters or getattr(layer, "merged", False)),
    )
    if hasattr(duplicate, "unload_and_optionally_merge_module"):
        plain = duplicate.unload_and_optionally_merge_module(
            merge=merges, safe_merge=False, adapter_names=None
        )
    else:
        if merges:
            duplicate.merge()
        plain = duplicate.get_base_layer()
    return {f"{name}.{key}": value for key, value in plain.state_dict().items()}
