"""`save_pretrained`."""

import json
import os
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from ..._api import arguments
from ..._checkpoint.adapters import renamed_by_peft
from ..._checkpoint.contents import refuse_adapter_beside
from ..._checkpoint.group import CheckpointGroup
from ..._checkpoint.libraries import DIFFUSERS, TRANSFORMERS, class_name, configs_of, library_of
from ..._checkpoint.locations import local_path_of, names_in
from ..._checkpoint.model import ModelState, plain_name
from ..._errors import CheckpointError
from ..._quantized.checkpoint_weights import entries_of
from ..._runtime.units.lookup import unit_around
from ..._tensor.sharded import sharded_packing
from ..._torch.tensors import is_dense
from .._support import drafting, gathered, has_adapters, move_files, with_full_model


def save_pretrained(model: nn.Module, path: str | os.PathLike[str], *, max_shard_bytes: int = 2**31) -> None:
    """Write a folder that the model's own `from_pretrained` loads. All ranks must call this.

    The first rank gathers and writes one file at a time. A model with PEFT adapters saves only those.

    Args:
        model: Sharded or plain, from transformers or diffusers. Another library's is gathered whole on the
            first rank, for its own `save_pretrained`. Of a module without one, only weights are written.
        path: The folder. Weights that were saved there before are replaced once the new ones are written.
        max_shard_bytes: The most that a file holds, unless one unit is larger.
    """
    group = CheckpointGroup(model, "save_pretrained")
    model = getattr(model, "_orig_mod", model)
    if has_adapters(model):
        from ..peft import save_adapter

        return save_adapter(model, path)
    if library_of(model) == "other":
        return _save_by_its_own_method(group, model, path)
    group.from_first(lambda: refuse_adapter_beside(path, names_in(local_path_of(path))))
    save_weights(group, model, path, max_shard_bytes)


def save_weights(
    group: CheckpointGroup, model: nn.Module, path: str | os.PathLike[str], max_shard_bytes: int = 2**31
) -> None:
    """The state dict as safetensors, with the configs of a model from transformers or diffusers."""
    group.prepare_to_save()
    model = getattr(model, "_orig_mod", model)
    naming = DIFFUSERS if library_of(model) == "diffusers" else TRANSFORMERS

    def plan() -> list[dict[str, Tensor]]:
        if type(max_shard_bytes) is not int or max_shard_bytes < 1:
            raise arguments.wrong("max_shard_bytes", max_shard_bytes, "a positive integer")
        return _split(model, _tensors_to_save(model, group), max_shard_bytes)

    groups, file_of, sizes = group.do(plan), dict[str, str](), list[int]()
    metadata = group.do(lambda: _metadata(groups))
    with drafting(group, path) as (folder, draft):

        def write(name: str, own: dict[str, Tensor], full_tensors: dict[str, Tensor]) -> None:
            tensors = _flattened(_entries(own, full_tensors))[0]
            if isinstance(model, PreTrainedModel):
                tensors = revert_weight_conversion(model, tensors)
            tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
            save_file(tensors, draft / name, metadata=metadata)
            file_of.update(dict.fromkeys(tensors, name))
            sizes.extend(tensor.nbytes for tensor in tensors.values())

        def finish() -> None:
            if len(groups) > 1:
                index = {"metadata": {"total_size": sum(sizes)}, "weight_map": file_of}
                (draft / naming.index).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
            _save_configs(model, draft)
            stale = set(filter(naming.matches, os.listdir(folder))) - set(os.listdir(draft))
            move_files(draft, folder)
            for name in stale:
                (folder / name).unlink()

        for number, tensors in enumerate(groups, 1):
            name = f"{naming.part(number, len(groups))}.safetensors" if len(groups) > 1 else naming.single
            full_tensors = gathered(tensors, keep=group.rank == 0)
            group.from_first(lambda: write(name, tensors, full_tensors))  # noqa: B023
        group.from_first(finish)
    if library_of(model) in ("transformers", "diffusers") and (renamed := renamed_by_peft(model)):
        warnings.warn(
            f"PEFT has wrapped {renamed}, so from_pretrained will not find its weights in {path}. Merge or "
            "unload PEFT's layers first, or read the folder into the same model with load_pretrained.",
            stacklevel=3,
        )


def _save_by_its_own_method(group: CheckpointGroup, model: Any, path: str | os.PathLike[str]) -> None:
    group.prepare_to_save()
    with drafting(group, path) as (folder, draft):
        with_full_model(group, model, lambda: None if group.rank else model.save_pretrained(str(draft)))
        group.from_first(lambda: move_files(draft, folder))


def _entries(own: dict[str, Tensor], full_tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """It empties `full_tensors`."""
    tensors: dict[str, Tensor] = {}
    for key, value in own.items():
        tensors |= entries_of(key, value, full_tensors.pop(key))
    return tensors


def _flattened(tensors: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """torchao's types as plain tensors, and the metadata that says how they go together."""
    if all(map(is_dense, tensors.values())):
        return tensors, {}
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    flattened: tuple[dict[str, Tensor], dict[str, str]] = flatten_tensor_state_dict(tensors)
    return flattened


def _metadata(groups: list[dict[str, Tensor]]) -> dict[str, str]:
    """transformers wants that of the whole model in each file."""
    on_meta = {}
    for key, value in (item for tensors in groups for item in tensors.items()):
        meta, packing = torch.empty(value.shape, dtype=value.dtype, device="meta"), sharded_packing(value)
        on_meta[key] = packing.assemble(meta) if packing else meta
    return {**_flattened(on_meta)[1], "format": "pt"}


def _tensors_to_save(model: nn.Module, group: CheckpointGroup) -> dict[str, Tensor]:
    state = ModelState(model, group).values
    if other := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise CheckpointError(f"{other[0]} is not a tensor, so safetensors can't hold it.")
    ties = getattr(model, "all_tied_weights_keys", {})
    dropped = {target for target, source in ties.items() if state.get(target) is state.get(source)}
    dropped.update(getattr(model, "_keys_to_ignore_on_save", None) or ())
    return {key: tensor for key, tensor in state.items() if key not in dropped}


def _split(model: nn.Module, tensors: dict[str, Tensor], most: int) -> list[dict[str, Tensor]]:
    """A unit stays in one file, because transformers may have to fuse its tensors as it saves them."""
    units = {plain_name(name): unit_around(sub) for name, sub in model.named_modules(remove_duplicate=False)}
    by_unit: defaultdict[Any, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        by_unit[units.get(key.rpartition(".")[0])][key] = tensor
    groups, used = [dict[str, Tensor]()], 0
    for members in by_unit.values():
        size = sum(tensor.numel() * tensor.element_size() for tensor in members.values())
        if used and used + size > most:
            groups.append({})
            used = 0
        groups[-1].update(members)
        used += size
    return groups


def _save_configs(model: nn.Module, folder: Path) -> None:
    if not isinstance(model, PreTrainedModel):
        for name, config in configs_of(model).items():
            (folder / name).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        return
    model.config.dtype, model.config.architectures = model.dtype, [class_name(model)]
    if model.is_remote_code():
        custom_object_save(model, folder, config=model.config)  # type: ignore[arg-type]
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
