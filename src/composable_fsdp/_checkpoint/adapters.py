"""Which of a model's tensors make up each of its PEFT adapters, and their names in the adapter's file.

PEFT chooses them. It is shown tensors without values, so nothing is gathered and one rank may ask alone.
"""

import json
import math
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import CheckpointError

PEFT_PREFIX = "base_model.model."
"""Before the base model's names, in a `PeftModel` and in every adapter's file."""
_STORED_PROMPTS = "PROMPT_TUNING", "PREFIX_TUNING"
_STATISTICS = "running_mean", "running_var", "num_batches_tracked"


def is_peft_model(model: nn.Module) -> bool:
    peft = sys.modules.get("peft.peft_model")
    return peft is not None and isinstance(model, peft.PeftModel)


def owns_adapters(model: nn.Module) -> bool:
    """A `PeftModel`, or a model with injected adapters. A tuner such as `LoraModel` only wraps the latter."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    is_tuner = tuners is not None and isinstance(model, tuners.BaseTuner)
    return is_peft_model(model) or (bool(vars(model).get("peft_config")) and not is_tuner)


def renamed_by_peft(model: nn.Module) -> str | None:
    """The first submodule that PEFT has wrapped. A freshly built model has other names for its weights."""
    if "peft" not in sys.modules:
        return None
    from peft import PeftModel
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    wrappers = PeftModel | BaseTunerLayer | AuxiliaryTrainingWrapper
    return next((name for name, module in model.named_modules() if isinstance(module, wrappers)), None)


def describe_adapters(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """`model` is a `PeftModel` or has had adapters injected, and `state` is its state dict."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    adapters: dict[str, Any] = {}
    for name in model.peft_config:
        adapters[name] = {"config": adapter_config(model, name)}
        if model.peft_config[name].peft_type == "LORA":
            adapters[name]["is_rescaled"] = any(_is_rescaled(layer, name) for layer in layers)
        try:
            adapters[name]["tensors"] = adapter_keys(model, name, state)
        except CheckpointError as error:
            adapters[name]["problem"] = str(error)
    active = [name for layer in layers for name in layer.active_adapters] or model.active_adapters
    return {
        "is_wrapped": is_peft_model(model),
        "adapters": adapters,
        "active": list(dict.fromkeys(active)),
        "is_merged": any(layer.merged for layer in layers),
        "entries": len(state),
    }


def _is_rescaled(layer: Any, name: str) -> bool:
    """Whether a LoRA layer's scale has been set by hand. No file holds that."""
    if name not in getattr(layer, "scaling", ()):
        return False
    alpha, rank = layer.lora_alpha[name], layer.r[name]
    return not math.isclose(layer.scaling[name], alpha / (rank**0.5 if layer.use_rslora.get(name) else rank))


def adapter_config(model: Any, name: str) -> dict[str, Any]:
    """What PEFT writes into `adapter_config.json`."""
    base = model.get_base_model() if is_peft_model(model) else model
    config: dict[str, Any] = model.peft_config[name].to_dict() | {"inference_mode": True}
    config["base_model_name_or_path"] = config["base_model_name_or_path"] or _path_of(base)
    if config["task_type"] is None:
        kind = next(kind for kind in type(base).__mro__ if not kind.__name__.startswith("FSDP"))
        config["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    return {key: sorted(value) if isinstance(value, set) else value for key, value in config.items()}


def _path_of(base: nn.Module) -> str | None:
    return str(vars(base).get("name_or_path") or "") or None


def adapter_keys(model: Any, name: str, state: Mapping[str, Any]) -> dict[str, str]:
    """For each name in the adapter's file, the key in `state`."""
    config = model.peft_config[name]
    keys = _prompt_keys(config, name, state) if config.is_prompt_learning else _layer_keys(model, name, state)
    taken = {id(state[key]) for key in keys.values()}
    return keys | {key: key for key in trained_in_base(model, state) if id(state[key]) not in taken}


def trained_in_base(model: Any, state: Mapping[str, Any]) -> list[str]:
    """What training changes outside the adapters, such as an unfrozen norm.

    PEFT leaves it out of an adapter's file, but loads it from there. So we put it in.
    """
    return [
        key
        for key, value in state.items()
        if getattr(value, "requires_grad", False) or key.rpartition(".")[2] in _STATISTICS
        if not model.peft_config.keys() & key.split(".")
    ]


def _prompt_keys(config: Any, name: str, state: Mapping[str, Any]) -> dict[str, str]:
    """PEFT would run the prompt's encoder. Where that is one table, the table is the result."""
    table = f"prompt_encoder.{name}.embedding.weight"
    if config.peft_type not in _STORED_PROMPTS or [key for key in state if name in key.split(".")] != [table]:
        raise _is_computed(name)
    return {"prompt_embeddings": table}


def _layer_keys(model: Any, name: str, state: Mapping[str, Any]) -> dict[str, str]:
    from peft import get_peft_model_state_dict

    config = model.peft_config[name]
    if config.peft_type == "ADALORA" and config.rank_pattern:
        raise _is_computed(name)
    on_meta = {
        key: torch.empty(value.shape, dtype=value.dtype, device="meta")
        for key, value in state.items()
        if isinstance(value, Tensor)
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about a file that is not being written.
        chosen = get_peft_model_state_dict(
            model, dict(on_meta), name, save_embedding_layers=_has_new_vocabulary(model, config)
        )
    keys = {id(meta): key for key, meta in on_meta.items()}
    if not all(id(value) in keys for value in chosen.values()):
        raise _is_computed(name)
    return {saved_as: keys[id(value)] for saved_as, value in chosen.items()}


def _is_computed(name: str) -> CheckpointError:
    return CheckpointError(f"PEFT computes the file of the adapter {name!r} from the model.")


def _has_new_vocabulary(model: Any, config: Any) -> bool:
    """Whether the embeddings were resized since the base was loaded. PEFT itself would ask the Hub."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    if not (base_path := config.base_model_name_or_path) or not hasattr(model, "get_input_embeddings"):
        return False
    try:
        local = Path(base_path, "config.json")
        path = local if local.is_file() else try_to_load_from_cache(base_path, local.name)
    except HFValidationError:  # a folder that is gone
        return False
    if not isinstance(path, str | Path):
        return False
    original = type(model.config).from_dict(json.loads(Path(path).read_bytes()))
    before, now = (getattr(each.get_text_config(), "vocab_size", None) for each in (original, model.config))
    return bool(before != now)
