"""The manifest: which files make up a checkpoint, and where each tensor's pieces are."""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .._errors import CheckpointError
from .._layout import Shape
from .tensorfile import is_shape
from .values import dtype_name, dtype_named

NAME, FORMAT, VERSION = "manifest.json", "composable-fsdp", 1
RANK_RECORD = "rank.json"
"""The tensor in each file whose bytes are what that rank has of its own."""
DATA_FILE = re.compile(r"rank-\d{5,}\.(?P<id>[0-9a-f]{16})\.safetensors")


def data_file(rank: int, identity: str) -> str:
    return f"rank-{rank:05}.{identity}.safetensors"


def path_of(path: object) -> Path:
    """What a user gave, as an absolute path without links."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise CheckpointError(f"path must be a string or a Path, not a {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text.strip():
        raise CheckpointError("path is empty.")
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text):
        raise CheckpointError(f"{text} is a URL. Give a path on a mounted file system.")
    return Path(os.path.realpath(os.path.expanduser(text)))


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, separators=(",", ":"), sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Stored:
    """One tensor. File `ranks[i]` has its elements from `i * step - origin` up to where the next starts."""

    dtype: torch.dtype
    shape: Shape
    ranks: tuple[int, ...]
    step: int
    origin: int = 0

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The rank, first element and end of each piece that has elements in this range."""
        while start < stop:
            index = (start + self.origin) // self.step
            low = index * self.step - self.origin
            start = min(low + self.step, self.numel)
            yield self.ranks[index], max(low, 0), start


def tensors_to_json(tensors: Mapping[str, Stored]) -> dict[str, Any]:
    """Most tensors have the same ranks, so those are listed once."""
    groups: dict[tuple[int, ...], int] = {}
    table = {
        name: {
            "dtype": dtype_name(stored.dtype),
            "shape": stored.shape,
            "group": groups.setdefault(stored.ranks, len(groups)),
            "step": stored.step,
            "origin": stored.origin,
        }
        for name, stored in tensors.items()
    }
    return {"groups": list(groups), "tensors": table}


def tensors_from_json(record: Mapping[str, Any], world_size: int) -> dict[str, Stored]:
    if not all(is_shape(group) and max(group) < world_size for group in record["groups"]):
        raise ValueError("groups")
    groups, tensors = list(map(tuple, record["groups"])), {}
    for name, entry in record["tensors"].items():
        shape, group, step, origin = (entry[key] for key in ("shape", "group", "step", "origin"))
        if not is_shape(shape) or not is_shape([group, step, origin]):
            raise ValueError(name)
        stored = tensors[name] = Stored(
            dtype_named(entry["dtype"]), tuple(shape), groups[group], step, origin
        )
        if stored.numel and stored.numel + origin > step * len(stored.ranks):
            raise ValueError(name)
    return tensors


def to_text(body: Mapping[str, Any]) -> str:
    """One line for each field, so that `head` shows what matters."""
    fields = {"format": FORMAT, "version": VERSION, **body}
    fields["checksum"] = digest(fields)
    lines = (f'"{key}": {json.dumps(value, allow_nan=False)}' for key, value in fields.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


class NewerFormatError(CheckpointError):
    """The checkpoint may be whole, but only a later version can tell."""


def read(folder: Path) -> dict[str, Any]:
    path = folder / NAME
    if not path.is_file():
        raise CheckpointError(_why_not_a_checkpoint(folder))
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is truncated or corrupt: it is not JSON ({error}).") from error
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise CheckpointError(f"{path} is not the manifest of a composable-fsdp checkpoint.")
    version = fields.get("version")
    if type(version) is int and version > VERSION:
        raise NewerFormatError(
            f"{path} has the newer format version {version}, and this library reads up to {VERSION}. "
            "Upgrade composable-fsdp."
        )
    try:
        for rank, file in enumerate(fields["files"]):
            if not DATA_FILE.fullmatch(file["name"]) or file["name"] != data_file(rank, fields["id"]):
                raise CheckpointError(
                    f"{path} names {file['name']!r}, which is outside the checkpoint's own files."
                )
        if fields.pop("checksum") != digest(fields):
            raise CheckpointError(f"{path} is corrupt or was edited: it does not match its checksum.")
        if version != VERSION or len(fields["files"]) != fields["world_size"]:
            raise ValueError("version or world_size")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{path} is corrupt: a field is missing or wrong ({error}).") from error
    return fields


def _why_not_a_checkpoint(folder: Path) -> str:
    if not folder.exists():
        return f"{folder} does not exist."
    if not folder.is_dir():
        return f"{folder} is a file, and a checkpoint is a folder with a {NAME}."
    found, hint = sorted(os.listdir(folder)), ""
    if ".metadata" in found:
        hint = " torch.distributed.checkpoint wrote it: load it with that, into sharded_state_dict(model)."
    elif inner := [name for name in found if os.path.isfile(folder / name / NAME) and name[0] != "."]:
        hint = f" Did you mean {folder / inner[-1]}?"
    elif any(name.endswith(".safetensors") and not DATA_FILE.fullmatch(name) for name in found):
        hint = " Its safetensors files can be read with load_pretrained."
    return f"{folder} is not a checkpoint: {NAME} is missing.{hint}"
