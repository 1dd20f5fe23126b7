"""What an export of a checkpoint holds: a state dict, or what the model's library expects in a folder."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError, listing
from .._layout import Shape
from .adapters import PEFT_PREFIX
from .libraries import (
    ADAPTER_CONFIG,
    CONFIG,
    DIFFUSERS,
    DIFFUSERS_LORA,
    GENERATION_CONFIG,
    PEFT,
    TRANSFORMERS,
    Naming,
    entries_under,
)
from .reader import Checkpoint, Saved

BY_HAND = (
    "Load the checkpoint into the model, in one process if you like, and call "
    "composable_fsdp.integrations.transformers.save_pretrained."
)


@dataclass(frozen=True)
class Computed:
    """A tensor that is made when its turn comes."""

    shape: Shape
    dtype: torch.dtype
    full: Callable[[], Tensor]


@dataclass(frozen=True)
class Contents:
    state: dict[str, Any]
    """Each tensor in it is a `Saved` or a `Computed`."""
    naming: Naming = TRANSFORMERS
    configs: dict[str, Any] = field(default_factory=dict)
    """By the name of its file."""
    metadata: dict[str, str] = field(default_factory=dict)
    """For the header of a safetensors file."""


class SavedModel:
    """A checkpoint's model as the first rank had it, or the submodule at `path`."""

    def __init__(self, checkpoint: Checkpoint, path: str = "") -> None:
        for rank in range(checkpoint.world_size):
            checkpoint.file(rank)
        self.checkpoint, self.path = checkpoint, path
        self.state = entries_under(path, checkpoint.first.model())
        self.omitted = list(entries_under(path, dict.fromkeys(checkpoint.first.state["omitted"])))
        models = {name: json.loads(text) for name, text in checkpoint.manifest.get("models", {}).items()}
        if path and not self.state:
            known = f" Its libraries' models are: {listing(list(filter(None, models)))}." * any(models)
            raise CheckpointError(f"{checkpoint.folder} has nothing of a module named {path!r}.{known}")
        self.described: dict[str, Any] = models.get(path, {})
        """See `libraries.manifest_fields`. Empty for a module of no library."""
        self.inner = [f"{path}.{name}" if path else name for name in entries_under(path, models) if name]
        """The paths of the libraries' models that it holds."""
        self.is_older = "models" not in checkpoint.manifest
        if self.is_older:
            self._describe_older()

    def _describe_older(self) -> None:
        """An older manifest has only the text of the root's config."""
        parts = {part for key in self.state for part in key.split(".")}
        has_prompt = {"prompt_encoder", "base_model"} <= parts  # SAM has a prompt_encoder of its own.
        if has_prompt or parts & {"base_layer", "lora_A", "modules_to_save", "adaption_prompt"}:
            self.described = {
                "class": "the model",
                "problem": "an earlier release noted none of its adapters",
            }
        elif (config := self.checkpoint.manifest["config"]) and not self.path:
            configs = {CONFIG: json.loads(config)}
            self.described = {
                "class": "the model",
                "library": "transformers",
                "configs": configs,
                "peft": None,
            }

    def require_description(self) -> None:
        if problem := self.described.get("problem"):
            raise CheckpointError(
                f"{self.checkpoint.folder} lacks the configs of {self.described['class']}: {problem}. "
                f"{BY_HAND}"
            )

    def require_frozen(self, keys: list[str], remedy: str) -> None:
        if keys:
            raise CheckpointError(
                f"{self.checkpoint.folder} was saved with trainable_only, and lacks {listing(keys)}. {remedy}"
            )

    def chosen_adapters(self, name: str | None) -> list[str]:
        """The named one, or else those that were active."""
        self.require_description()
        if not (peft := self.described.get("peft")):
            inner = f" Choose one of its modules with --module: {listing(self.inner)}." * bool(self.inner)
            raise CheckpointError(f"The model in {self.checkpoint.folder} has no PEFT adapters.{inner}")
        if name is not None and name not in peft["adapters"]:
            raise CheckpointError(f"The model has no adapter {name!r}. It has: {listing(peft['adapters'])}.")
        names = list(peft["active"]) if name is None else [name]
        if rescaled := [each for each in names if peft["adapters"][each].get("is_rescaled")]:
            raise CheckpointError(
                f"The adapter {rescaled[0]!r} had another scale than its config gives, as after set_adapters "
                "with weights. Load the checkpoint into the model, set that scale, and merge it there."
            )
        return names

    def base_in_folder(self, state: dict[str, Any]) -> Contents:
        """The library's folder for these weights of the model without its adapters."""
        if self.described["library"] == "other":
            raise CheckpointError(
                f"{self.described['class']} has a save_pretrained of its own, whose files only it knows. "
                f"{BY_HAND}{self._advice_on_inner()}"
            )
        if renamed := self.described.get("renamed"):
            raise CheckpointError(
                f"PEFT has wrapped {renamed}, so from_pretrained would not find its weights. Load the "
                f"checkpoint into the model, merge or unload PEFT's layers, and save that."
                f"{self._advice_on_inner()}"
            )
        naming = DIFFUSERS if self.described["library"] == "diffusers" else TRANSFORMERS
        return Contents(state, naming, self.described["configs"])

    def _advice_on_inner(self) -> str:
        return f" Or choose a part with --module: {listing(self.inner)}." * bool(self.inner)

    def in_folder(self, adapter: str | None) -> Contents:
        self.require_description()
        if adapter is not None or self.described.get("peft"):
            return self._adapter(self.chosen_adapters(adapter))
        if not self.described:
            return Contents(self.state)
        self.require_frozen(self.omitted, f"from_pretrained would make them up. {BY_HAND}")
        return self.base_in_folder(self.state)

    def _adapter(self, names: list[str]) -> Contents:
        peft = self.described["peft"]
        if len(names) != 1:
            raise CheckpointError(
                f"A folder holds one adapter, and {len(names)} were active. Choose among "
                f"{listing(peft['adapters'])} with --adapter, or pass --merge."
            )
        adapter = peft["adapters"][names[0]]
        if problem := adapter.get("problem"):
            raise CheckpointError(f"{problem} {BY_HAND}")
        if peft["entries"] != len(self.state) + len(self.omitted):
            raise CheckpointError(f"Rank 0 had only a part of the adapter, as in a pipeline. {BY_HAND}")
        keys: dict[str, str] = adapter["tensors"]
        self.require_frozen([key for key in keys.values() if key not in self.state], BY_HAND)
        tensors: dict[str, Saved] = {saved_as: self.state[key] for saved_as, key in keys.items()}
        if self.described["library"] == "diffusers" and not peft["is_wrapped"]:
            return Contents(tensors, DIFFUSERS_LORA, metadata=diffusers_metadata(adapter["config"]))
        prefix = "" if peft["is_wrapped"] else PEFT_PREFIX
        configs = {ADAPTER_CONFIG: adapter["config"]}
        if generation := self.described["configs"].get(GENERATION_CONFIG):
            configs[GENERATION_CONFIG] = generation
        return Contents({prefix + name: saved for name, saved in tensors.items()}, PEFT, configs)


def diffusers_metadata(config: dict[str, Any]) -> dict[str, str]:
    """diffusers keeps an adapter's config in the header of its weights."""
    if config["peft_type"] != "LORA":
        raise CheckpointError(
            f"diffusers loads only LoRA, and the adapter is {config['peft_type']}. Merge it."
        )
    own = {key: value for key, value in config.items() if key not in ("auto_mapping", "inference_mode")}
    return {"lora_adapter_metadata": json.dumps(own, sort_keys=True)}


def refuse_adapter_beside(folder: object, names: list[str]) -> None:
    """Before a whole model is written into a folder with these files."""
    if ADAPTER_CONFIG in names:
        raise CheckpointError(
            f"{folder} holds an adapter, which from_pretrained would put on top of these weights. Write "
            "them into another folder."
        )
