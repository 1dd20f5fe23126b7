"""From the meta device straight into shards."""

import contextlib
import copy
import os
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from torch import nn
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import build_glob_alternation

from ..._api import arguments
from ..._checkpoint.group import CheckpointGroup
from ..._checkpoint.model import ModelState, refuse_keys
from ..._checkpoint.pretrained import without_leftovers
from ..._errors import CheckpointError, ShardingError
from .._support import shard_options
from . import _quantized
from ._files import Files
from ._parallel import shard

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def from_config(
    model_class: Any,
    config: PreTrainedConfig,
    *,
    dtype: torch.dtype = torch.float32,
    distributed_config: Any = None,
    **options: Any,
) -> PreTrainedModel:
    """A new sharded model, initialised as transformers would. All ranks must call this.

    Args:
        model_class: Such as `AutoModelForCausalLM` or `LlamaForCausalLM`.
        config: The model's config.
        dtype: That of the stored weights. `mixed_precision` sets the one to compute in.
        distributed_config: As for `from_pretrained`.
        options: Keywords of `fully_shard`. The default `policy` is `"auto"`.
    """
    options = shard_options(options)
    if getattr(config, "quantization_config", None):
        raise ShardingError("The config is that of a quantized model, which only from_pretrained can make.")
    model = _on_meta(model_class, config, dtype)
    shard(model, distributed_config, options)
    initialize(model)
    return model


def from_pretrained(
    model_class: Any,
    name_or_path: str | os.PathLike[str],
    *,
    config: PreTrainedConfig | None = None,
    dtype: torch.dtype = torch.float32,
    strict: bool = True,
    distributed_config: Any = None,
    quantization_config: Any = None,
    **options: Any,
) -> PreTrainedModel:
    """A sharded model with pretrained weights, in evaluation mode. All ranks must call this.

    Args:
        model_class: Such as `AutoModelForCausalLM` or `LlamaForCausalLM`.
        name_or_path: A folder with safetensors files or `pytorch_model.bin`, or the name of such a model on
            the Hub.
        config: Instead of the folder's, for instance with another `num_labels` or `attn_implementation`.
        dtype: That of the stored weights. `mixed_precision` sets the one to compute in.
        strict: Refuse missing and unexpected weights. If False, a head that is new or has another size is
            initialised.
        distributed_config: transformers' `DistributedConfig`, or a dict of its fields. With `tp_size` or
            `ep_size` the model's own plans are applied, and the rest is sharded over `fsdp_size` ranks.
        quantization_config: A `BitsAndBytesConfig` or a `TorchAoConfig`. The weights are quantized a unit at
            a time. A folder that is quantized already needs none.
        options: Keywords of `fully_shard`. The default `policy` is `"auto"`.
    """
    options, folder = shard_options(options), _folder_of(name_or_path)
    arguments.flag("strict", strict)
    if not isinstance(config, PreTrainedConfig | None):
        raise arguments.wrong("config", config, "a PreTrainedConfig")
    if config is None:
        if not (folder / "config.json").is_file():
            raise CheckpointError(f"{folder} has no config.json. Pass config.")
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config = copy.deepcopy(config)
    quantizer = _quantized.quantizer_for(config, quantization_config, distributed_config)
    model = _on_meta(model_class, config, dtype)
    model.name_or_path = model.config.name_or_path = os.fspath(name_or_path)
    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    if quantizer:
        _quantized.replace_layers(model, quantizer, folder, dtype)
    with contextlib.closing(Files(model, folder, quantizer)) as files:
        _untie_what_differs(model, files)
        if quantizer:
            _quantized.quantize_and_shard(model, quantizer, files, dtype, options)
        else:
            shard(model, distributed_config, options)
        loaded = load_weights(model, folder, strict=strict, api="from_pretrained", files=files)
    for key in loaded:
        vars(model.get_parameter_or_buffer(key))["_is_hf_initialized"] = True
    initialize(model)
    model.train(False)
    return model


def initialize(model: Any) -> None:
    """Materialize what has no values yet, such as rotary buffers.

    A `param_init_fn` could not do this, because many models initialise a layer from the block around it.
    """
    model.initialize_weights()
    CheckpointGroup(model, "initialising the model", only_reading=True).prepare()


def load_weights(
    model: nn.Module, folder: Path, *, strict: bool, api: str, files: Files | None = None
) -> list[str]:
    """Returns the keys of the tensors that were loaded. `files` are the folder's, if they are open."""
    group = CheckpointGroup(model, api, only_reading=True)
    with contextlib.ExitStack() as stack:
        files = files or group.do(lambda: stack.enter_context(contextlib.closing(Files(model, folder))))
        state = group.do(lambda: ModelState(model, group))
        resized = [] if strict else _resized_head(model, state, files)
        loaded = group.do(lambda: state.packed({k: v for k, v in files.direct.items() if k not in resized}))
        group.do(lambda: state.match(loaded))
        group.do(group.do(lambda: state.stage(loaded)))
        converted = files.converted()
        while pair := group.do(lambda: next(converted, None)):
            key, value = pair
            group.do(lambda: state.match({key: value}))  # noqa: B023
            if key in state.direct:
                state.direct[key].detach().copy_(value)
            loaded[key] = value.to("meta")
        if isinstance(model, PreTrainedModel):
            vars(model)["_weight_conversions"] = files.used_rules()  # saving undoes the same ones
    loaded.update({key: state.values[key] for key in files.quantized})
    missing, unexpected = state.match(loaded)
    if strict:
        optional = [*(getattr(model, "_keys_to_ignore_on_load_missing", None) or ())]
        optional += map(re.escape, getattr(model, "_keys_to_ignore_on_save", None) or ())
        missing = [key for key in missing if not any(re.search(pattern, key) for pattern in optional)]
        group.do(lambda: refuse_keys(missing, without_leftovers(model, unexpected)))
    return [key for key in loaded if key in state.direct]


def _resized_head(model: nn.Module, state: ModelState, files: Files) -> list[str]:
    """The keys outside the base model whose shape the config has changed. Inside it, that is an error."""
    base = {id(value) for value in getattr(model, "base_model", model).state_dict(keep_vars=True).values()}
    return [
        key
        for key, saved in files.direct.items()
        if (own := state.direct.get(key)) is not None and id(own) not in base and saved.shape != own.shape
    ]


def _folder_of(name_or_path: object) -> Path:
    if not isinstance(name_or_path, str | os.PathLike) or not os.fspath(name_or_path):
        raise arguments.wrong("name_or_path", name_or_path, "a folder or the name of a model on the Hub")
    folder = Path(name_or_path).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or not isinstance(name_or_path, str) or not _HUB_NAME.fullmatch(name_or_path):
        raise CheckpointError(f"{folder} is not a folder.")
    try:
        wanted = ["config.json", "generation_config.json", "model*.safetensors", "model*.index.json"]
        folder = Path(snapshot_download(name_or_path, allow_patterns=wanted))
        if any(folder.glob("model*.safetensors")):
            return folder
        pickled = ["pytorch_model*.bin", "pytorch_model.bin.index.json"]
        return Path(snapshot_download(name_or_path, allow_patterns=pickled))
    except (OSError, HFValidationError) as error:
        raise CheckpointError(
            f"{name_or_path} is not a folder, and could not be had from the Hub: {error}"
        ) from error


def _on_meta(model_class: Any, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    build = getattr(model_class, "from_config", None) or getattr(model_class, "_from_config", None)
    if not isinstance(model_class, type) or build is None:
        raise arguments.wrong("model_class", model_class, "a class such as AutoModelForCausalLM")
    if not isinstance(config, PreTrainedConfig):
        raise arguments.wrong("config", config, "a PreTrainedConfig")
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise arguments.wrong("dtype", dtype, "a floating-point torch.dtype")
    # Unless it is told, an auto class asks at the terminal whether to run the code that a config names.
    trust = {} if issubclass(model_class, PreTrainedModel) else {"trust_remote_code": False}
    with torch.device("meta"):
        model: PreTrainedModel = build(copy.deepcopy(config), dtype=dtype, **trust)
    if delicate := model._get_dtype_plan(dtype):
        pattern = build_glob_alternation(list(delicate))[0]
        for name, tensor in model.state_dict(keep_vars=True).items():
            if pattern.search(name) and tensor.is_floating_point():
                tensor.data = tensor.data.float()
    return model


def _untie_what_differs(model: PreTrainedModel, files: Files) -> None:
    """Some configs tie weights that their files hold with different values, as those of T5 1.1 do."""
    for target, source in list(model.all_tied_weights_keys.items()):
        saved = [files.direct[key] for key in (target, source) if key in files.direct]
        if len(saved) == 2 and not torch.equal(saved[0].full(), saved[1].full()):
            owner, _, name = target.rpartition(".")
            setattr(model.get_submodule(owner), name, copy.deepcopy(model.get_parameter(target)))
            del model.all_tied_weights_keys[target]
