"""Hugging Face models from their configs, and batches for them. No weight is read and no hub code is run."""

import contextlib
import difflib
import inspect
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ShardingError
from .._text import first_line
from .meter import META

_NAMES_CODE = ("attn_implementation", "experts_implementation", "kernel_config", "auto_map")
"""Through such keys a config can name code on a hub, which transformers would fetch and run."""
_QUANTIZATION = ("quantization_config", "compression_config")
"""These say how the published files store the weights, and not what the model is."""
_MOST_CONFIG_BYTES = 1 << 25
_SIZES = ("hidden_size", "num_hidden_layers")


@contextlib.contextmanager
def no_hub_kernels() -> Iterator[None]:
    """Where the `kernels` package is installed, some models fetch code as they are built or run."""
    before, os.environ["USE_HUB_KERNELS"] = os.environ.get("USE_HUB_KERNELS"), "NO"
    try:
        yield
    finally:
        del os.environ["USE_HUB_KERNELS"]
        if before is not None:
            os.environ["USE_HUB_KERNELS"] = before


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ShardingError("A Hugging Face model needs transformers: pip install transformers.") from error
    return transformers


def read_config(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(_MOST_CONFIG_BYTES + 1)
    if len(content) > _MOST_CONFIG_BYTES:
        raise ShardingError(f"{path} is too large for a config. Give config.json, or the folder that has it.")
    try:
        config = json.loads(content, object_hook=_special_float)
    except (ValueError, RecursionError) as error:
        raise ShardingError(f"{path} is not valid JSON: {first_line(error)}.") from error
    if not isinstance(config, dict):
        raise ShardingError(f"{path} must hold a JSON object, not a {type(config).__name__}.")
    return config


def _special_float(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes `{"__float__": "Infinity"}`."""
    if value.keys() == {"__float__"} and value["__float__"] in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])
    return value


def fetch_config(name: str) -> dict[str, Any]:
    transformers = _transformers()
    try:
        path = transformers.utils.cached_file(name, "config.json")
    except Exception as error:
        raise ShardingError(
            f"{name} is no file or folder here, and its config can't be had from the hub: {first_line(error)}"
        ) from error
    return read_config(Path(path))


def model_from(
    fields: dict[str, Any], source: str, attention: str | None, quantized: bool = False
) -> nn.Module:
    transformers, kind = _transformers(), fields.get("model_type")
    if not isinstance(kind, str):
        raise ShardingError(f"{source} has no model_type, so it is not the config of a Hugging Face model.")
    if kind not in transformers.CONFIG_MAPPING:
        near = difflib.get_close_matches(kind.strip().lower(), transformers.CONFIG_MAPPING.keys(), 1, 0.8)
        problem = f"is unknown (the nearest is {near[0]!r})" if near else "is unknown"
        if "auto_map" in fields:
            problem = "needs code from its repository, which is never run"
        raise ShardingError(
            f"{source}: model_type {kind!r} {problem}. Upgrade transformers, or pass module:function."
        )
    try:
        options = {"attn_implementation": attention} if attention else {}
        config = transformers.CONFIG_MAPPING[kind].from_dict(_architecture(fields), **options)
        _set_for_training(config)
        _check_sizes(config)
        with torch.device(META):
            model: nn.Module = _class_of(config)(config)
    except Exception as error:
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        problem = "needs a package for its" if isinstance(error, ImportError) else "does not describe a valid"
        raise ShardingError(f"{source} {problem} {kind} model: {reason}") from error
    for key, value in _left_to_default(config, fields).items():
        print(f"{source} has no {key}, so it is taken to be {value}.", file=sys.stderr)
    if not quantized and (scheme := _quantization(fields)):
        print(
            f"{source} is published quantized ({scheme}). The plan is for its dequantized weights, "
            "stored in --dtype. For frozen bitsandbytes weights, give --quantize.",
            file=sys.stderr,
        )
    return model


def _quantization(fields: dict[str, Any]) -> str | None:
    """The method that a config names, or that one of its parts does."""
    for key in _QUANTIZATION:
        if found := fields.get(key):
            method = found.get("quant_method") if isinstance(found, dict) else None
            return repr(method) if method else f"it has a {key}"
    parts = (part for part in fields.values() if isinstance(part, dict))
    return next(filter(None, map(_quantization, parts)), None)


def _left_to_default(config: Any, fields: dict[str, Any]) -> dict[str, int]:
    """The main sizes that the file lacks, and those that it seems to misspell: any key is accepted."""
    given = {config.attribute_map.get(name, name) for name in fields}
    missing = {
        key: value
        for key, value in vars(config).items()
        if isinstance(value, int) and key not in given and key[0] != "_"
    }
    unknown = given - set(inspect.signature(type(config)).parameters)
    meant = {near for name in unknown for near in difflib.get_close_matches(name.lower(), missing, 1, 0.85)}
    meant.update(config.attribute_map.get(name, name) for name in _SIZES)
    found = {key: value for key, value in missing.items() if key in meant}
    for name, part in _parts(config).items():
        own = fields.get(name)
        if isinstance(own, dict):
            found |= {f"{name}.{key}": value for key, value in _left_to_default(part, own).items()}
    return found


def _parts(config: Any) -> dict[str, Any]:
    """The configs of a composite model's parts."""
    parts = {name: getattr(config, name, None) for name in config.sub_configs}
    return {name: part for name, part in parts.items() if isinstance(part, _transformers().PreTrainedConfig)}


def _set_for_training(config: Any) -> None:
    """The parts of a composite model have configs of their own, and would be built in those dtypes."""
    config.dtype, config.use_cache = torch.float32, False
    for part in _parts(config).values():
        _set_for_training(part)


def _check_sizes(config: Any) -> None:
    """transformers builds a model with these, though not the one that was meant."""
    for part in (config, config.get_text_config(decoder=True)):
        for name in (*_SIZES, "vocab_size"):
            if isinstance(size := vars(part).get(part.attribute_map.get(name, name)), int) and size < 1:
                raise ValueError(f"{name} is {size}.")


def _architecture(value: Any) -> Any:
    """A config, and each part of it, without the keys that name code or a quantization."""
    if not isinstance(value, dict):
        return value
    dropped = (*_NAMES_CODE, *_QUANTIZATION)
    return {k: _architecture(v) for k, v in value.items() if not any(name in k for name in dropped)}


def _class_of(config: Any) -> Any:
    transformers = _transformers()
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    first = "SEQ_TO_SEQ_CAUSAL_LM" if getattr(config, "is_encoder_decoder", False) else "MASKED_LM"
    for head in (first, "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "IMAGE_CLASSIFICATION"):
        if type(config) in (mapping := getattr(transformers, f"MODEL_FOR_{head}_MAPPING")):
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    return transformers.MODEL_MAPPING[type(config)]


def inputs_for(model: Any, batch: int, seq: int | None) -> dict[str, Tensor]:
    """A batch with labels, so that the model's own loss is counted. Its tokens have no padding."""
    name, config, kind = model.main_input_name, model.config, type(model).__name__
    per_sample = kind.endswith(("ForSequenceClassification", "ForImageClassification"))
    labels = {"labels": _tokens(batch)} if per_sample else {}
    if name == "pixel_values":
        size = seq or getattr(config, "image_size", None) or 224
        shape = size if isinstance(size, list | tuple) else (size, size)
        dtype = next(model.parameters()).dtype
        pixels = torch.empty(batch, getattr(config, "num_channels", 3), *shape, dtype=dtype, device=META)
        return {name: pixels, **labels}
    if name != "input_ids":
        raise ShardingError(
            f"{kind} takes {name}, for which there is no standard batch. "
            "Pass a module:function that returns the model and its inputs."
        )
    if seq is None:
        raise ShardingError(f"{kind} takes text, so --batch needs --seq too.")
    if model.can_generate() or kind.endswith(("ForMaskedLM", "ForTokenClassification")):
        labels = {"labels": _tokens(batch, seq)}
    if per_sample and getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = 0  # a decoder classifies no batch without one
    if getattr(config, "is_encoder_decoder", False):
        labels["decoder_input_ids"] = _tokens(batch, seq)
    return {name: _tokens(batch, seq), **labels}


def _tokens(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int64, device=META)
