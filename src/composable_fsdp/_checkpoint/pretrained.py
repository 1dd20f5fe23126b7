"""`load_pretrained`."""

import contextlib
import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from torch import nn

from .._api import arguments
from .._errors import CheckpointError, listing
from .._tensor.sharded import ShardedTensor
from . import manifest
from .foreign import way_in
from .group import CheckpointGroup
from .libraries import TRANSFORMERS
from .locations import (
    Location,
    PathLike,
    StorageOptions,
    exists,
    is_dir,
    is_file,
    is_symlink,
    location_of,
    names_in,
)
from .manifest import Stored
from .model import LoadResult, ModelState, plain_name, refuse_keys
from .reader import Saved, Source

Rename = Callable[[str], str | None] | Mapping[str, str | None] | None

SINGLE, INDEX = TRANSFORMERS.single, TRANSFORMERS.index
_PICKLED = [f"{stem}pytorch_model.bin{end}" for stem in ("", "diffusion_") for end in ("", ".index.json")]


def load_pretrained(
    model: nn.Module,
    path: PathLike,
    *,
    strict: bool = True,
    rename: Rename = None,
    storage_options: StorageOptions = None,
) -> LoadResult:
    """Read weights straight into the shards. All the model's ranks must call this.

    Args:
        model: Sharded or plain. If it came from the meta device, only what the files lack is initialised.
        path: A safetensors file, a state dict from `torch.save`, an index of several files, or a Hugging Face
            folder. It may be a URL.
        strict: Refuse missing and unexpected keys. Tied weights need to be there only once.
        rename: A function or mapping from names in the files to names in the model. None drops a tensor.
        storage_options: For a URL, the arguments of its fsspec file system.

    Raises:
        CheckpointError: On all ranks. Files, keys and shapes are checked before anything changes.
    """
    group = CheckpointGroup(model, "load_pretrained", only_reading=True)
    with contextlib.ExitStack() as stack:
        staged: list[tuple[LoadResult, Callable[[], None]]] = []

        def stage() -> str:
            state = ModelState(model, group)
            found = location_of(path, storage_options)
            # Hugging Face's cache keeps links to files with other names, so a file is taken as it was given.
            is_link = isinstance(found, Path) and is_file(found) and is_symlink(Path(path).expanduser())
            paths, file_of = find_files(Path(path).expanduser().absolute() if is_link else found)
            tensors = list_tensors(source := stack.enter_context(contextlib.closing(Source(paths))), file_of)
            offered = _renamed(tensors, _add_or_drop_prefix(state, tensors) if rename is None else rename)
            offered = state.packed(offered)
            missing, unexpected = state.match(offered)
            unexpected = without_leftovers(model, unexpected)
            if arguments.flag("strict", strict):
                refuse_keys(missing, unexpected, "Map names with rename. ")
                state.refuse_untied(offered)
            source.expect(state.reads(offered))
            staged.append(
                (LoadResult(missing_keys=missing, unexpected_keys=unexpected), state.stage(offered))
            )
            shared = (
                k for k, v in state.direct.items() if isinstance(v, ShardedTensor) and state.is_common(v)
            )
            return manifest.digest([key for key in shared if key in offered])

        if len(set(group.ask(stage))) > 1:
            raise CheckpointError("load_pretrained found different tensors on different ranks.")
        result, write = staged[0]
        group.do(write)
    return result


def find_files(path: Location) -> tuple[list[Location], dict[str, int] | None]:
    """The files, and which of them has each tensor if an index says so."""
    if not exists(path):
        raise CheckpointError(
            f"{path} does not exist. Give a file, a folder or a URL; no hub is asked for a name."
        )
    if is_dir(path):
        path = _choose_in(path)
    if path.suffix.lower() != ".json":
        return [path], None
    try:
        file_of = dict(json.loads(path.read_bytes())["weight_map"])
        names = {name: PurePosixPath(name) for name in sorted(set(file_of.values()))}
    except (ValueError, LookupError, TypeError) as error:
        raise CheckpointError(f"{path} is corrupt, or is not an index with a weight_map: {error}") from error
    if outside := [name for name, parsed in names.items() if parsed.is_absolute() or ".." in parsed.parts]:
        raise CheckpointError(f"{path} names {outside[0]!r}, which is outside its folder.")
    numbers = {name: number for number, name in enumerate(names)}
    return [path.parent / name for name in names], {key: numbers[name] for key, name in file_of.items()}


def _choose_in(folder: Location) -> Location:
    names = [name for name in names_in(folder) if not name.startswith(".")]
    if manifest.is_among(names):
        raise CheckpointError(f"{folder} was written by save_checkpoint. Read it with load_checkpoint.")
    indexes = [name for name in names if name.endswith(".safetensors.index.json")]
    found = [name for name in (SINGLE, INDEX) if name in names][:1] or indexes
    found = found or [name for name in names if name.endswith(".safetensors")]
    if len(found) == 1:
        return folder / found[0]
    if found:
        raise CheckpointError(f"{folder} has no {INDEX}, and several files: {listing(found)}. Name one.")
    if pickled := [name for name in _PICKLED if name in names]:
        return folder / pickled[0]
    advice = way_in(names) or "If the weights have another name, give their file."
    raise CheckpointError(f"{folder} has no safetensors file and no {_PICKLED[0]}. {advice}")


def list_tensors(source: Source, file_of: dict[str, int] | None) -> dict[str, Saved]:
    """The tensors in the files that `find_files` found."""
    tensors = {}
    for name, index in (dict.fromkeys(source.file(0).tensors, 0) if file_of is None else file_of).items():
        file = source.file(index)
        if (extent := file.tensors.get(name)) is None:
            raise CheckpointError(f"The index places {name} in {file.path}, which lacks it.")
        if extent.dtype is None:
            raise CheckpointError(f"{name} in {file.path} has a dtype that can't be loaded.")
        tensors[name] = Saved(
            source, name, Stored(extent.dtype, extent.shape, (index,), math.prod(extent.shape))
        )
    return tensors


def _renamed(tensors: dict[str, Saved], rename: Any) -> dict[str, Saved]:
    if not isinstance(rename, Mapping) and not callable(rename):
        raise arguments.wrong("rename", rename, "a function or a mapping of names")
    renamed: dict[str, Saved] = {}
    for name, saved in tensors.items():
        key = rename.get(name, name) if isinstance(rename, Mapping) else rename(name)
        if key is None:
            continue
        if not isinstance(key, str):
            raise CheckpointError(f"rename gave {key!r} for {name}. It must give a name, or None.")
        if (key := plain_name(key)) in renamed:
            raise CheckpointError(f"Both {renamed[key].name} and {name} would be loaded into {key}.")
        renamed[key] = saved
    return renamed


def _add_or_drop_prefix(state: ModelState, tensors: dict[str, Saved]) -> dict[str, str]:
    """Hugging Face loads a bare model's weights into one with a head, and the reverse."""
    prefix = getattr(state.model, "base_model_prefix", None)
    if not prefix or not isinstance(prefix, str):
        return {}
    prefix += "."
    in_model, in_files = (any(key.startswith(prefix) for key in keys) for keys in (state.values, tensors))
    if in_model and not in_files:
        return {name: prefix + name for name in tensors if name not in state.values}
    return {name: name.removeprefix(prefix) for name in tensors} if in_files and not in_model else {}


def without_leftovers(model: nn.Module, keys: list[str]) -> list[str]:
    """Older files hold buffers that the model now computes, or says it has no use for."""
    computed = {plain_name(name) for name, _ in model.named_buffers(remove_duplicate=False)}
    patterns = [
        pattern
        for module in model.modules()
        for pattern in getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    ]
    patterns += [r"rotary_emb\.inv_freq$"] * any(name.endswith("rotary_emb.inv_freq") for name in computed)
    return [key for key in keys if key not in computed and not any(re.search(p, key) for p in patterns)]
