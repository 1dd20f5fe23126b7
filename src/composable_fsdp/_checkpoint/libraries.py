"""What a checkpoint notes of other libraries' models, so that `consolidate` can write their folders.

No library is imported here. A program that has such a model has imported its library.
"""

import json
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from .adapters import describe_adapters, is_peft_model, owns_adapters, renamed_by_peft
from .model import plain_name
from .values import dtype_name

CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"


@dataclass(frozen=True)
class Naming:
    """What a library calls its files of weights."""

    stem: str
    has_index: bool = True
    """Whether its loader can read them from several files."""
    former: str | None = None
    """The stem under which earlier releases wrote the same weights. A new export replaces those too."""

    @property
    def single(self) -> str:
        return f"{self.stem}.safetensors"

    @property
    def index(self) -> str:
        return f"{self.single}.index.json"

    def part(self, number: int, count: int) -> str:
        return f"{self.stem}-{number:05}-of-{count:05}"

    def matches(self, name: str) -> bool:
        stem = f"({self.stem}|{self.former or self.stem})"
        return bool(re.fullmatch(rf"{stem}(-\d+-of-\d+(\.new)*)?\.safetensors(\.index\.json)?", name))


TRANSFORMERS, DIFFUSERS = Naming("model"), Naming("diffusion_pytorch_model", former="model")
PEFT, DIFFUSERS_LORA = Naming("adapter_model", False), Naming("pytorch_lora_weights", False)


def library_of(model: nn.Module) -> str | None:
    """Whose format the model's weights have: "transformers", "diffusers", "other", or None for no one's."""
    transformers = sys.modules.get("transformers.modeling_utils")
    if transformers and isinstance(model, transformers.PreTrainedModel):
        return "transformers"
    diffusers, save = sys.modules.get("diffusers.models.modeling_utils"), _own_save(model)
    if diffusers and save is diffusers.ModelMixin.save_pretrained:
        return "diffusers"
    return "other" if save else None


def _own_save(model: nn.Module) -> Any:
    """That of the class, since wrappers pass on the attributes of what they wrap."""
    return getattr(type(model), "save_pretrained", None)


def class_name(model: nn.Module) -> str:
    """Without what FSDP2 and its adapter put before it."""
    return type(model).__name__.removeprefix("FSDP")


def configs_of(model: Any) -> dict[str, Any]:
    """By the name of its file, each config that the model's own `save_pretrained` writes."""
    library = library_of(model)
    if library == "diffusers":
        return {CONFIG: json.loads(model.to_json_string()) | {"_class_name": class_name(model)}}
    if library != "transformers":
        return {}
    as_it_is = {"architectures": [class_name(model)], "dtype": dtype_name(model.dtype)}
    configs = {CONFIG: json.loads(model.config.to_json_string()) | as_it_is}
    configs[CONFIG].pop("transformers_weights", None)  # It names the file that the model came from.
    if model.can_generate():
        text = model.generation_config.to_json_string(keys_to_pop=["compile_config"])
        configs[GENERATION_CONFIG] = json.loads(text)
    return configs


def manifest_fields(root: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` is the root's. This sends no message and never raises: the weights are worth saving anyway."""
    models: dict[str, str] = {}
    described: set[int] = set()
    for name, module in root.named_modules():
        if id(module) in described or not (_own_save(module) or owns_adapters(module)):
            continue
        if not (own := entries_under(path := plain_name(name), state)):  # as for a pipeline's list of stages
            continue
        try:
            # As text, since a config may hold infinity, which the manifest may not.
            models[path] = json.dumps(_describe(module, own))
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            models[path] = json.dumps({"class": class_name(module), "problem": problem})
        if owns_adapters(module):
            described.update(map(id, module.modules()))
        elif library_of(module) != "other":  # That may wrap one that we can write, as an adapted part may be.
            described.update(id(part) for part in module.modules() if not owns_adapters(part))
    return {"config": None, "models": models}


def entries_under(path: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """The state of the submodule at `path`, under the names that it has by itself."""
    prefix = path and f"{path}."
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def _describe(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    base = model.get_base_model() if is_peft_model(model) else model
    return {
        "class": class_name(base),
        "library": library_of(base),
        "configs": configs_of(base),
        "peft": describe_adapters(model, state) if owns_adapters(model) else None,
        "renamed": None if owns_adapters(model) else renamed_by_peft(model),
    }
