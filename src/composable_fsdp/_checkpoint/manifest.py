"""The manifest: which files make up a checkpoint, and where each tensor's pieces are."""

import contextlib
import hashlib
import json
import math
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import CheckpointError, DamagedError
from .._layout import Shape
from .._region import Region
from .foreign import way_in
from .locations import Location, exists, is_dir, is_file, names_in, size_of
from .remote import RemotePath
from .tensorfile import is_shape
from .values import dtype_name, dtype_named
from .visibility import exists_now

NAME, FORMAT, VERSION = "manifest.json", "composable-fsdp", 2
MOST_BYTES = 2**30
"""Of the manifest, and of each rank's record. Tensors don't count, only the Python values around them."""
RANK_RECORD = "rank.json"
"""The tensor in each file whose bytes are what that rank has of its own."""
DATA_FILE = re.compile(r"rank-\d{5,}\.(?P<id>[0-9a-f]{16})\.safetensors")


def data_file(rank: int, identity: str) -> str:
    return f"rank-{rank:05}.{identity}.safetensors"


def is_among(names: Collection[str]) -> bool:
    """Whether a folder with these files is a checkpoint, be it intact or damaged."""
    return NAME in names and any(map(DATA_FILE.fullmatch, names))


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, separators=(",", ":"), sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Stored:
    """One tensor. File `ranks[i]` has its elements from `i * step - origin` up to where the next starts.

    A tensor-parallel one has `tiles` instead: its tensor-parallel shards, each stored in that way.
    """

    dtype: torch.dtype
    shape: Shape
    ranks: tuple[int, ...] = ()
    step: int = 0
    origin: int = 0
    tiles: tuple[tuple[Region, "Stored"], ...] = ()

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

    def place(stored: Stored) -> dict[str, Any]:
        if stored.tiles:
            return {"tiles": [{"runs": region.runs, **place(tile)} for region, tile in stored.tiles]}
        group = groups.setdefault(stored.ranks, len(groups))
        return {"group": group, "step": stored.step, "origin": stored.origin}

    table = {
        name: {"dtype": dtype_name(stored.dtype), "shape": stored.shape, **place(stored)}
        for name, stored in tensors.items()
    }
    return {"groups": list(groups), "tensors": table}


def tensors_from_json(record: Mapping[str, Any], world_size: int, *, full: bool = True) -> dict[str, Stored]:
    """Unless they must be `full`, tensors may lack some of their tiles."""
    if not all(is_shape(group) and max(group) < world_size for group in record["groups"]):
        raise ValueError("groups")
    groups, tensors = list(map(tuple, record["groups"])), {}
    for name, entry in record["tensors"].items():
        if not is_shape(entry["shape"]):
            raise ValueError(name)
        dtype, shape = dtype_named(entry["dtype"]), tuple(entry["shape"])
        if "tiles" not in entry:
            tensors[name] = _placed(name, entry, Stored(dtype, shape), groups)
            continue
        regions = [_region(name, tile["runs"], shape) for tile in entry["tiles"]]
        if full and not _fill_exactly(regions, shape):
            raise ValueError(name)
        tiles = (
            (region, _placed(name, tile, Stored(dtype, region.shape), groups))
            for region, tile in zip(regions, entry["tiles"], strict=True)
        )
        tensors[name] = Stored(dtype, shape, tiles=tuple(tiles))
    return tensors


def _placed(name: str, entry: Mapping[str, Any], stored: Stored, groups: list[tuple[int, ...]]) -> Stored:
    group, step, origin = entry["group"], entry["step"], entry["origin"]
    if not is_shape([group, step, origin]) or (
        stored.numel and stored.numel + origin > step * len(groups[group])
    ):
        raise ValueError(name)
    return Stored(stored.dtype, stored.shape, groups[group], step, origin)


def _region(name: str, dims: Any, shape: Shape) -> Region:
    if len(dims) != len(shape):
        raise ValueError(name)
    for runs, size in zip(dims, shape, strict=True):
        edges = [*(edge for start, stop in runs for edge in (start, stop)), size]
        if not is_shape(edges) or edges != sorted(edges):
            raise ValueError(name)
    return Region(tuple(tuple(map(tuple, runs)) for runs in dims))


def _fill_exactly(regions: list[Region], shape: Shape) -> bool:
    """A mesh cuts each dimension into runs, and each way to choose one set of them is one region."""
    choices = [{region.runs[dim] for region in regions} for dim in range(len(shape))]
    for sets, size in zip(choices, shape, strict=True):
        edges = [0, *(edge for run in sorted(run for runs in sets for run in runs) for edge in run), size]
        if edges[::2] != edges[1::2]:
            return False
    return len(regions) == len(set(regions)) == math.prod(map(len, choices))


def _needs_format_2(body: Mapping[str, Any]) -> bool:
    """It is format 1 with tiles, quantized weights, and optimizer state for one rank's local shard."""
    state = body["state"]
    return (
        any("tiles" in entry for entry in body["tensors"].values())
        or any(isinstance(value, dict) and "quantized" in value for _, value in state["model"])
        or any("part" in entry for saved in state["optimizers"].values() for entry in saved["state"].values())
    )


def to_text(body: Mapping[str, Any]) -> str:
    """One line for each field, so that `head` shows what matters."""
    fields = {"format": FORMAT, "version": 2 if _needs_format_2(body) else 1, **body}
    fields["checksum"] = digest(fields)
    lines = (f'"{key}": {json.dumps(value, allow_nan=False)}' for key, value in fields.items())
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    refuse_size("The manifest", len(text))
    return text


def refuse_size(what: object, size: int) -> None:
    if size > MOST_BYTES:
        raise CheckpointError(
            f"{what} has {size:,} bytes, and the limit is {MOST_BYTES:,}. Save large values as tensors."
        )


class NewerFormatError(CheckpointError):
    """The checkpoint may be intact, but only a later version can tell."""


def read(folder: Location) -> dict[str, Any]:
    path = folder / NAME
    size = size_of(path)
    if size is None and exists_now(path):
        size = size_of(path)
    if size is None:
        raise _why_not_a_checkpoint(folder)
    refuse_size(path, size)
    try:
        fields = json.loads(path.read_bytes())
    except RecursionError as error:
        raise DamagedError(f"{path} is corrupt: it is nested deeper than any save makes it.") from error
    except ValueError as error:
        raise DamagedError(f"{path} is truncated or corrupt: it is not JSON ({error}).") from error
    if not isinstance(fields, dict) or fields.get("format") != FORMAT:
        raise DamagedError(f"{path} is not the manifest of a composable-fsdp checkpoint.")
    version = fields.get("version")
    if type(version) is int and version > VERSION:
        raise NewerFormatError(
            f"{path} has the newer format version {version}, and this library reads up to {VERSION}. "
            "Upgrade composable-fsdp."
        )
    try:
        for rank, file in enumerate(fields["files"]):
            if not DATA_FILE.fullmatch(file["name"]) or file["name"] != data_file(rank, fields["id"]):
                raise DamagedError(
                    f"{path} names {file['name']!r}, which is outside the checkpoint's own files."
                )
        if fields.pop("checksum") != digest(fields):
            raise DamagedError(f"{path} is corrupt or was edited: it does not match its checksum.")
        if type(version) is not int or version < 1 or len(fields["files"]) != fields["world_size"]:
            raise ValueError("version or world_size")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError(f"{path} is corrupt: a field is missing or wrong ({error}).") from error
    return fields


def _why_not_a_checkpoint(folder: Location) -> CheckpointError:
    if not (found := names_in(folder)):
        if isinstance(folder, RemotePath):
            folder.require_bucket()
        if not exists(folder):
            return CheckpointError(f"{folder} does not exist.")
        if not is_dir(folder):
            return CheckpointError(f"{folder} is a file, and a checkpoint is a folder with a {NAME}.")
    hint, visible = "", (name for name in reversed(found[-100:]) if name[0] != ".")
    if inner := next((name for name in visible if _has_manifest(folder / name)), None):
        hint = f" Did you mean {folder / inner}?"
    elif advice := way_in(found):
        hint = f" {advice}"
    elif any(name.endswith((".safetensors", ".bin")) and not DATA_FILE.fullmatch(name) for name in found):
        hint = " Its weights can be read with load_pretrained."
    kind = DamagedError if any(map(DATA_FILE.fullmatch, found)) else CheckpointError
    return kind(f"{folder} is not a checkpoint: {NAME} is missing.{hint}")


def _has_manifest(folder: Location) -> bool:
    with contextlib.suppress(OSError):
        return is_file(folder / NAME)
    return False
