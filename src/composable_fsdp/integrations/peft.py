"""Save the PEFT adapters of a sharded model, or stream it with them merged. Training needs nothing special.

Importing this also lets LoRA adapt and merge quantized layers that are sharded already.
"""

import contextlib
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._checkpoint.adapters import PEFT_PREFIX, adapter_config, adapter_keys, is_peft_model, trained_in_base
from .._checkpoint.contents import diffusers_metadata
from .._checkpoint.group import CheckpointGroup
from .._checkpoint.libraries import DIFFUSERS_LORA, PEFT, library_of
from .._checkpoint.model import ModelState
from .._errors import ShardingError, listing
from ._support import drafting, gathered, has_adapters, move_files, require

require("peft")

from peft import get_peft_model_state_dict  # noqa: E402
from safetensors.torch import load, save_file  # noqa: E402

from ._lora import show_quantized_layers_to_lora  # noqa: E402
from ._merging import iter_full_state  # noqa: E402

__all__ = ["iter_full_state", "save_adapter"]

show_quantized_layers_to_lora()


def save_adapter(model: nn.Module, path: str | os.PathLike[str], **options: Any) -> None:
    """Write the adapters in PEFT's format, gathering nothing of the frozen base. All ranks must call this.

    What training changes in the base, such as an unfrozen norm, is saved with them.

    Args:
        model: A `PeftModel`, or a model of transformers or diffusers after `add_adapter`.
        path: The folder.
        options: Keywords of the model's own `save_pretrained`, such as `selected_adapters`.
            For diffusers, `adapter_name`.
    """
    group = CheckpointGroup(model, "save_adapter")
    tuned: Any = getattr(model, "_orig_mod", model)
    if not has_adapters(tuned):
        raise ShardingError(f"save_adapter takes a PeftModel, and {type(model).__name__} is not one.")
    group.prepare_to_save()
    state = group.do(lambda: ModelState(tuned, group).values)
    if library_of(tuned) == "diffusers":
        return _save_for_diffusers(group, tuned, state, path, options)
    wanted = group.do(lambda: _adapter_tensors(tuned, state, options))
    # PEFT looks through all the keys, so the rest is there, without values. Every rank runs its
    # `save_pretrained`, which for prompt tuning calls a part of the model.
    trained = trained_in_base(tuned, state)
    state = _without_values(state) | gathered(wanted | {key: state[key] for key in trained}, keep=True)
    prefix = "" if is_peft_model(tuned) else PEFT_PREFIX
    with drafting(group, path) as (folder, draft):
        is_first = group.rank == 0
        with contextlib.nullcontext(draft) if is_first else tempfile.TemporaryDirectory() as target:
            group.do(
                lambda: tuned.save_pretrained(
                    str(target), state_dict=state, is_main_process=is_first, **options
                )
            )
        group.from_first(lambda: _add_to_files(draft, {prefix + key: state[key] for key in trained}))
        group.from_first(lambda: move_files(draft, folder))


def _add_to_files(folder: Path, tensors: dict[str, Tensor]) -> None:
    if not tensors:
        return
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    for file in folder.rglob(PEFT.single):
        save_file(load(file.read_bytes()) | tensors, file, {"format": "pt"})
    for file in folder.rglob(f"{PEFT.stem}.bin"):
        torch.save(torch.load(file, weights_only=True) | tensors, file)


def _save_for_diffusers(
    group: CheckpointGroup, model: Any, state: dict[str, Any], path: str | os.PathLike[str], options: Any
) -> None:
    """The file that `load_lora_adapter` reads. Its own `save_lora_adapter` would write one rank's shards."""

    def choose() -> tuple[dict[str, str], dict[str, str]]:
        if unknown := options.keys() - {"adapter_name"}:
            raise ShardingError(
                f"For a model of diffusers, the only option is adapter_name, not {min(unknown)}."
            )
        names = [options["adapter_name"]] if options else list(model.peft_config)
        if len(names) != 1 or names[0] not in model.peft_config:
            raise ShardingError(f"Choose one adapter with adapter_name: {listing(model.peft_config)}.")
        return adapter_keys(model, names[0], state), diffusers_metadata(adapter_config(model, names[0]))

    keys, metadata = group.do(choose)
    tensors = gathered({saved_as: state[key] for saved_as, key in keys.items()}, keep=group.rank == 0)
    with drafting(group, path) as (folder, draft):

        def write() -> None:
            contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
            save_file(contiguous, draft / DIFFUSERS_LORA.single, {"format": "pt", **metadata})
            move_files(draft, folder)

        group.from_first(write)


def _without_values(state: dict[str, Any]) -> dict[str, Any]:
    return {
        key: torch.empty(value.shape, dtype=value.dtype, device="meta") if torch.is_tensor(value) else value
        for key, value in state.items()
    }


def _adapter_tensors(model: Any, state: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Those with an adapter's name in theirs, and what else PEFT picks, such as resized embeddings."""
    adapters = set(model.peft_config)
    own = {key: value for key, value in state.items() if adapters.intersection(key.split("."))}
    offered = _without_values(state) | {
        key: torch.ones(value.shape, dtype=value.dtype) for key, value in own.items()
    }
    embeddings = options.get("save_embedding_layers", "auto")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the save itself gives them again
        chosen = [
            get_peft_model_state_dict(model, dict(offered), adapter, save_embedding_layers=embeddings)
            for adapter in model.peft_config
        ]
    picked = {id(value) for tensors in chosen for value in tensors.values()}
    return own | {key: value for key, value in state.items() if id(offered[key]) in picked}
