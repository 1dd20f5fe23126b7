"""Quantizes a model as it loads, with transformers' own quantizers, and shards each unit before the next."""

import copy
import importlib.util
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import SkipParameters
from transformers.quantizers.auto import get_hf_quantizer
from transformers.utils.loading_report import LoadStateDictInfo
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..._api import arguments
from ..._api.install import children_first
from ..._api.policy import choose, large_layers
from ..._api.sharding import fully_shard
from ..._checkpoint.pretrained import find_files
from ..._errors import CheckpointError, ShardingError, listing
from ..._runtime.units.lending import lending
from ._files import Files

_METHODS = "bitsandbytes", "torchao"


def quantizer_for(config: PreTrainedConfig, wanted: Any, distributed_config: Any) -> Any:
    """None for a model that is not to be quantized. It notes the settings in `config`."""
    if not isinstance(wanted, QuantizationConfigMixin | None):
        raise arguments.wrong("quantization_config", wanted, "a BitsAndBytesConfig or a TorchAoConfig")
    chosen = getattr(config, "quantization_config", None) or wanted
    if chosen is None:
        return None
    method = chosen.get("quant_method", "bitsandbytes") if isinstance(chosen, dict) else chosen.quant_method
    if (method := getattr(method, "value", method)) not in _METHODS:
        raise ShardingError(
            f"Weights that are quantized with {method} can't be sharded. Load the model that they were made "
            "from, with a BitsAndBytesConfig or a TorchAoConfig."
        )
    if distributed_config is not None:
        raise ShardingError("Quantized weights can't have tensor or expert parallelism.")
    return get_hf_quantizer(config, copy.deepcopy(wanted), None, True, {})[0]  # type: ignore[no-untyped-call]


def replace_layers(model: PreTrainedModel, quantizer: Any, folder: Path, dtype: torch.dtype) -> None:
    paths = list(map(str, find_files(folder)[0]))
    with torch.device("meta"):
        quantizer.preprocess_model(model=model, dtype=dtype, device_map=None, checkpoint_files=paths)
    # The new layers' biases come frozen and in the default dtype. transformers' own load replaces them.
    for key, param in model.named_parameters():
        if not param.requires_grad and key.endswith(".bias"):
            param.requires_grad_().data = param.data.to(dtype)


def quantize_and_shard(
    model: Any, quantizer: Any, files: Files, dtype: torch.dtype, options: dict[str, Any]
) -> None:
    """Collective. Afterwards the quantized weights have their values, and the rest is still to be loaded."""
    wanted = [key for key, _ in model.named_parameters() if quantizer.param_needs_quantization(model, key)]
    if missing := [key for key in wanted if key not in files.quantized]:
        raise CheckpointError(
            f"Missing keys: {listing(missing)}. A new layer can't be quantized: name it among the modules "
            "that quantization_config skips."
        )
    device = arguments.device_of(options.get("device_id")) or torch.device("cpu")

    def prepare(tensor: Tensor) -> Tensor:
        return tensor.to(device) if quantizer.pre_quantized else tensor.to(device, dtype)

    files.prepare = prepare
    blocks = choose(model, options["policy"])
    layers = large_layers(model, options["policy"], blocks)
    chosen = {id(module) for module in (*blocks, *layers, model)}
    waiting = {key: id(model.get_submodule(key.rpartition(".")[0])) for key in wanted}
    options = {**options, "policy": None}
    for unit in [module for module in children_first(model, set()) if id(module) in chosen]:
        inside = set(map(id, unit.modules()))
        for key in [key for key, module in waiting.items() if module in inside]:
            _load(model, key, quantizer, files.quantized[key])
            del waiting[key]
        with lending([unit] if unit in layers else []):
            fully_shard(unit, **options)
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)
    if importlib.util.find_spec("peft"):
        importlib.import_module("..peft", __package__)


def _load(model: Any, key: str, quantizer: Any, rule: Any) -> None:
    """torchao's quantizer changes the layer itself, and the others return the weight."""
    info, wanted = LoadStateDictInfo({key}, set(), set(), [], {}, set()), model.get_parameter(key).shape
    if not quantizer.pre_quantized:
        rule.quantization_operation = quantizer.get_quantize_ops()
    try:
        made = rule.convert(key, model=model, config=model.config, hf_quantizer=quantizer, loading_info=info)
    except SkipParameters:
        raise CheckpointError(f"{key} could not be quantized: {info.conversion_errors[key]}") from None
    for name, weight in made.items():
        weight = weight[0] if isinstance(weight, list) else weight
        owner, _, attribute = name.rpartition(".")
        weight = weight if isinstance(weight, nn.Parameter) else nn.Parameter(weight, requires_grad=False)
        setattr(model.get_submodule(owner), attribute, weight)
    weight = model.get_parameter(key).requires_grad_(False)
    if (found := getattr(weight, "quant_state", weight).shape) != wanted:
        raise CheckpointError(
            f"The state does not fit: {key} has shape {tuple(found)}, but {tuple(wanted)} in the model."
        )
