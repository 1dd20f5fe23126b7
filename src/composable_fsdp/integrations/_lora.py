"""Gives PEFT's LoRA a quantized layer's full weight, for as long as it adapts or merges that layer.

PEFT goes by the weight's type and reads its scales, and a sharded weight is only bytes. Its own hook for
sharded weights works only with DeepSpeed, so its methods are wrapped. For any other layer they do as before.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft.tuners import lora
from torch import nn

from .._api.state_dict_hooks import own_shard
from .._errors import ShardingError
from .._quantized import stashes
from .._tensor.sharded import ShardedTensor
from .._torch.modules import parameters_of
from ._support import tables_with_addresses


@contextlib.contextmanager
def _unsharded(layer: Any) -> Iterator[None]:
    """Collective for a quantized layer. All ranks make the same change, so each keeps its own local shard."""
    base = layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer
    holder = parameters_of(base)
    param = holder.get("weight")
    if not isinstance(param, ShardedTensor) or (packing := param._sharding.packing) is None:
        yield
        return
    vector = param.full_tensor().to(param._sharding.topology.device)
    holder["weight"] = packing.assemble(vector, apart=True)
    try:
        yield
        if stashes.is_stashing(base):
            stashes.show_weight(base)
        changed = packing.pack(base.weight)
    finally:
        holder["weight"] = param
        if stashes.is_stashing(base):
            stashes.let_go(base)
    if changed is None:
        raise ShardingError(f"PEFT has changed the kind of {param._sharding.name}, which is sharded.")
    if not torch.equal(changed.to(vector.device), vector):
        with torch.no_grad():
            param.copy_(own_shard(changed, param))


def _showing_own_layer(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _unsharded(layer):
            return method(layer, *args, **kwargs)

    return wrapper


def show_quantized_layers_to_lora() -> None:
    adapt, unload = lora.LoraModel._create_and_replace, lora.LoraModel._unload_and_optionally_merge

    @functools.wraps(adapt)
    def wrapper(model: Any, config: Any, adapter_name: str, target: Any, *args: Any, **kwargs: Any) -> None:
        with _unsharded(target):
            adapt(model, config, adapter_name, target, *args, **kwargs)

    @functools.wraps(unload)
    def unloading(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        with tables_with_addresses(tuner.model):  # It looks whether they are still tied.
            return unload(tuner, *args, **kwargs)

    lora.LoraModel._create_and_replace = wrapper  # type: ignore[method-assign,assignment]
    lora.LoraModel._unload_and_optionally_merge = unloading  # type: ignore[method-assign,assignment]
    for kind in _quantized_layers():
        for name in ("merge", "unmerge"):
            setattr(kind, name, _showing_own_layer(getattr(kind, name)))


def _quantized_layers() -> list[type]:
    from peft.import_utils import is_bnb_available
    from peft.tuners.lora.torchao import TorchaoLoraLinear

    return [TorchaoLoraLinear, *([lora.Linear4bit, lora.Linear8bitLt] if is_bnb_available() else [])]
