"""`consolidate --merge`. The model is rebuilt without values, and PEFT merges one layer at a time."""

import copy
import functools
import importlib
import warnings
from typing import Any

import peft
import torch
from peft.functional import set_adapter
from torch import Tensor, nn

from .._checkpoint.adapters import PEFT_PREFIX
from .._checkpoint.contents import Computed, SavedModel
from .._checkpoint.libraries import CONFIG, entries_under
from .._checkpoint.reader import Saved
from .._errors import CheckpointError, listing
from ._merging import adapted_layers, layer_around, merged_layer

_BY_HAND = "Load the checkpoint into the model, in one process if you like, and call merge_and_unload."
_AROUND_THE_BASE = "base_layer", "original_module", "token_adapter"
"""What PEFT's layers put into the names of the tensors that they wrap."""


def merged_state(saved: SavedModel, adapter: str | None) -> dict[str, Saved | Computed]:
    """The base model's state dict with the chosen adapters merged. It also unties `saved`'s config."""
    chosen, described = saved.chosen_adapters(adapter), saved.described
    saved.require_frozen(saved.omitted, "Write the adapter's folder, and merge that into its base with PEFT.")
    if described["peft"]["is_merged"]:
        raise CheckpointError(f"The model was saved between merge_adapter and unmerge_adapter. {_BY_HAND}")
    if packed := [key for key, value in saved.state.items() if getattr(value, "quantized", None)]:
        raise CheckpointError(
            f"{packed[0]} is quantized, so merging would round the adapter away. Write the adapter's folder, "
            "and merge that into the original weights with PEFT."
        )
    base = _empty_base(described)
    plain = dict(base.state_dict())
    tables = _tied_tables(base)
    _add_adapters(base, described["peft"], chosen)
    state = entries_under(PEFT_PREFIX[:-1] if described["peft"]["is_wrapped"] else "", saved.state)
    if odd := sorted(state.keys() ^ base.state_dict().keys()):
        raise CheckpointError(
            f"The model is not the {described['class']} that its configs describe: only one of them has "
            f"{listing(odd)}. {_BY_HAND}"
        )
    layers = dict(adapted_layers(base, ""))
    if untied := sorted(tables & layers.keys()):
        if base.config.is_encoder_decoder:
            raise CheckpointError(
                f"Merging would untie {untied[0]}, and some encoder-decoder models scale their output only "
                "while it is tied. Write the adapter's folder."
            )
        described["configs"][CONFIG]["tie_word_embeddings"] = False

    @functools.lru_cache(1)
    def merge(name: str) -> dict[str, Tensor]:
        return _merge(name, layers[name], entries_under(name, state))

    dtypes = {_unwrapped(key): value.dtype for key, value in state.items()}
    merged: dict[str, Saved | Computed] = {}
    for key, meta in plain.items():
        if name := layer_around(key, layers):
            read = functools.partial(lambda name, key: merge(name)[key], name, key)
            merged[key] = Computed(tuple(meta.shape), dtypes[key], read)
        else:
            merged[key] = state[key]
    return merged


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _AROUND_THE_BASE)


def _empty_base(described: dict[str, Any]) -> Any:
    """Only the two libraries' own classes are built. Code that a config names is never run."""
    library, name = described["library"], described["class"]
    kind = getattr(importlib.import_module(library), name, None) if library in _BUILDERS else None
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise CheckpointError(f"{name} is no class of transformers or diffusers to rebuild. {_BY_HAND}")
    with torch.device("meta"):
        return _BUILDERS[library](kind, copy.deepcopy(described["configs"][CONFIG]))


_BUILDERS: dict[str, Any] = {
    "transformers": lambda kind, config: kind(kind.config_class.from_dict(config)),
    "diffusers": lambda kind, config: kind.from_config(config),
}


def _tied_tables(base: Any) -> set[str]:
    """The embedding and the head, if they are tied. An adapter on one of them sets them apart."""
    if not getattr(base, "all_tied_weights_keys", None) or (head := base.get_output_embeddings()) is None:
        return set()
    pair = base.get_input_embeddings(), head
    return {name for name, module in base.named_modules() if module in pair}


def _add_adapters(base: Any, described: dict[str, Any], chosen: list[str]) -> None:
    model = None
    for name, adapter in described["adapters"].items():
        config: Any = peft.PeftConfig.from_peft_type(**adapter["config"])
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise CheckpointError("A learned prompt is no change to the weights, so it can't be merged.")
        if problem := adapter.get("problem"):
            raise CheckpointError(f"{problem} {_BY_HAND}")
        if isinstance(getattr(config, "init_lora_weights", None), str):  # PiSSA and its like need values.
            config.init_lora_weights = True
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The training run has had them.
            if not described["is_wrapped"]:
                peft.inject_adapter_in_model(config, base, name)
            elif model is None:
                model = peft.get_peft_model(base, config, name)
            else:
                model.add_adapter(name, config)
    set_adapter(base, chosen)


def _merge(name: str, layer: nn.Module, saved: dict[str, Saved]) -> dict[str, Tensor]:
    """In float32 at least, so that the result is rounded once.

    A buffer that no state dict holds is NaN here, which shows whether the merge has read it.
    """
    on_meta = dict((*layer.named_parameters(), *layer.named_buffers()))
    lacking = [key for key in on_meta if key not in saved]
    found: dict[int, Tensor] = {}
    for key, meta in on_meta.items():
        value = torch.full(meta.shape, torch.nan) if key in lacking else saved[key].full()
        is_narrow = value.is_floating_point() and value.itemsize < 4
        found[id(meta)] = value.float() if is_narrow else value
    try:
        merged = merged_layer(name, layer, found)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        raise CheckpointError(f"PEFT could not merge {name}: {error} {_BY_HAND}") from error
    if lacking and any(value.isnan().any() for value in merged.values()):
        raise CheckpointError(f"Merging needs {name}.{lacking[0]}, which no checkpoint holds. {_BY_HAND}")
    return merged
