"""Streams a checkpoint's weights into the files that other programs read."""

import contextlib
import functools
import json
import mmap
import os
import re
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from .._errors import CheckpointError, listing
from .locations import Location, creating, exists, is_dir, make_parents, names_in, sync_folder
from .merging import parameters_apart
from .pretrained import INDEX, SINGLE
from .reader import Checkpoint, Saved
from .remote import RemotePath
from .streaming import in_buckets
from .tensorfile import BLOCK, CODES, Item, TensorFile, bytes_of, write_file
from .values import dtype_name

Counting = Callable[[Iterable[memoryview]], Iterable[memoryview]]
"""Passes the output on, and may count it."""
Files = dict[str, list[Item]]

_CONFIG = "config.json"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+(\.new)*)?\.safetensors(\.index\.json)?")


class Export:
    """The first rank's model state. Output is built under another name, and renamed once it is complete."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype | None, *, replace: bool) -> None:
        self._checkpoint, self._dtype, self._replace = checkpoint, dtype, replace
        for rank in range(checkpoint.world_size):
            checkpoint.file(rank)
        self._state = checkpoint.first.model()
        self.tensors = {key: value for key, value in self._state.items() if isinstance(value, Saved)}
        if packed := [key for key, saved in self.tensors.items() if saved.quantized]:
            raise CheckpointError(
                f"{packed[0]} is quantized, and only its library can write it for other programs. Load the "
                "checkpoint into the model, in one process if you like, and save that."
            )
        if apart := parameters_apart(checkpoint):
            raise CheckpointError(
                f"{checkpoint.folder} has other values of {listing(apart)} on each rank or mesh, as plain "
                "experts have, and one file would hold only the first rank's. Load it on the ranks that "
                "saved it, and write each rank's full_state_dict(model, rank0_only=False)."
            )
        self.others = {key: value for key, value in self._state.items() if key not in self.tensors}
        differing = dict.fromkeys(checkpoint.manifest["per_rank"])
        lacking = (name for name in differing if name not in checkpoint.first.tensors)
        self.elsewhere = [name.removeprefix("model/") for name in lacking if name.startswith("model/")]
        """Buffers that only other ranks have."""
        self.per_rank = [key for key, saved in self.tensors.items() if saved.name in differing]
        checkpoint.expect((saved, None) for saved in self.tensors.values())
        self.nbytes = sum(item.nbytes for item in self._items(iter))

    def _items(self, counting: Counting) -> list[Item]:
        """Tied weights are written under each name, since a reader may not know of the tie."""

        def chunks(key: str, dtype: torch.dtype) -> Iterable[memoryview]:
            return counting(_chunks(key, self.tensors[key], dtype))

        items = []
        for key, saved in self.tensors.items():
            dtype = self._dtype if self._dtype and saved.dtype.is_floating_point else saved.dtype
            items.append(Item(key, dtype, saved.shape, functools.partial(chunks, key, dtype)))
        return items

    def _portable_items(self, counting: Counting) -> list[Item]:
        items = self._items(counting)
        if odd := [item for item in items if item.dtype not in CODES or item.name == "__metadata__"]:
            raise CheckpointError(f"safetensors can't hold {odd[0].name} ({odd[0].dtype}). Write a .pt file.")
        return items

    def _refuse_to_replace(self, doomed: Sequence[Location]) -> None:
        if own := [path for path in doomed if path in self._checkpoint.paths]:
            raise CheckpointError(f"{own[0]} is part of the checkpoint. Write somewhere else.")
        if doomed and not self._replace:
            raise CheckpointError(f"{doomed[0]} already exists. Pass --force to replace it.")

    @contextlib.contextmanager
    def _scratch(self, folder: Path) -> Iterator[Path]:
        make_parents(folder / "any")
        with tempfile.TemporaryDirectory(prefix=".consolidating-", dir=folder) as name:
            yield Path(name)
        sync_folder(folder)

    def to_file(self, out: Location, counting: Counting) -> None:
        items = self._portable_items(counting)
        self._refuse_to_replace([out] * exists(out))
        if isinstance(out, RemotePath):  # An upload appears only when it is complete.
            out.parent.mkdir()
            write_file(out, items, checksums=False)
            return
        with self._scratch(out.parent) as scratch:
            write_file(scratch / SINGLE, items, checksums=False)
            os.replace(scratch / SINGLE, out)

    def to_torch(self, out: Location, counting: Counting) -> None:
        """`torch.save` wants all tensors at once, so they are mapped from a file and never held."""
        if isinstance(out, RemotePath):
            raise CheckpointError(f"A {out.suffix} file is made on a disk. To a URL, write safetensors.")
        items = self._items(counting)
        self._refuse_to_replace([out] * exists(out))
        with self._scratch(out.parent) as scratch:
            write_file(scratch / SINGLE, items, checksums=False)
            mapped = _map(scratch / SINGLE, items)
            first = {saved.name: key for key, saved in reversed(self.tensors.items())}
            state = OrderedDict(
                (key, mapped[first[value.name]] if key in mapped else value)
                for key, value in self._state.items()
            )
            with open(scratch / "model.pt", "wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(scratch / "model.pt", out)

    def to_folder(self, out: Location, counting: Counting, most_bytes: int) -> None:
        """Other files that are there, such as a tokenizer's or a configuration, stay as they are."""
        if exists(out) and not is_dir(out):
            raise CheckpointError(f"{out} is a file. To write one, end its name in .safetensors or .pt.")
        if out == self._checkpoint.folder:
            raise CheckpointError(f"{out} is the checkpoint itself. Write somewhere else.")
        items = self._portable_items(counting)
        groups = list(in_buckets(items, lambda item: item.nbytes, most_bytes)) or [[]]
        old = sorted(filter(_WEIGHTS.fullmatch, names := names_in(out)), key=lambda name: name != INDEX)
        self._refuse_to_replace([out / name for name in old])
        texts = (
            {_CONFIG: self._config()} if self._checkpoint.manifest["config"] and _CONFIG not in names else {}
        )
        if isinstance(out, RemotePath):
            return self._replace_in_store(out, _named(groups, old), texts, old)
        with self._scratch(out if exists(out) else out.parent) as scratch:
            (built := scratch / "model").mkdir()
            self._write_folder(built, _named(groups, ()), texts)
            sync_folder(built)
            if not exists(out):
                return os.rename(built, out)
            # The index goes first and comes last, so that no reader meets a mix of old and new files.
            for name in old:
                (out / name).unlink()
            for name in sorted(os.listdir(built), key=lambda name: name == INDEX):
                os.replace(built / name, out / name)

    def _replace_in_store(self, out: RemotePath, files: Files, texts: dict[str, Any], old: list[str]) -> None:
        """A store has no rename. So the new files go beside the old ones, and the index switches over."""
        out.mkdir()
        self._write_folder(out, files, texts)
        for name in sorted(set(old) - {INDEX}, key=lambda name: name != SINGLE):  # which readers prefer
            (out / name).unlink()

    def _write_folder(self, folder: Location, files: Files, texts: dict[str, Any]) -> None:
        for name, items in files.items():
            write_file(folder / name, items, checksums=False)
        index = {
            "metadata": {"total_size": self.nbytes},
            "weight_map": {item.name: name for name, items in files.items() for item in items},
        }
        for name, value in (*texts.items(), (INDEX, index)):
            _write_json(folder / name, value)

    def _config(self) -> dict[str, Any]:
        config: dict[str, Any] = json.loads(self._checkpoint.manifest["config"])
        if self._dtype:
            config["torch_dtype" if "torch_dtype" in config else "dtype"] = dtype_name(self._dtype)
        return config


def _chunks(key: str, saved: Saved, dtype: torch.dtype) -> Iterator[memoryview]:
    step = BLOCK // saved.dtype.itemsize
    for start in range(0, saved.stored.numel, step):
        piece = saved.read(start, (min(step, saved.stored.numel - start),))
        cast = piece.to(dtype)
        narrows = cast is not piece and torch.finfo(dtype).max < torch.finfo(saved.dtype).max / 2
        if narrows and cast.isinf().any() and (cast.isinf() & piece.isfinite()).any():
            raise CheckpointError(f"{key} has values that are too large for {dtype_name(dtype)}.")
        yield bytes_of(cast)


def _map(path: Path, items: list[Item]) -> dict[str, torch.Tensor]:
    with contextlib.closing(TensorFile(path)) as table, open(path, "rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    data, tensors = memoryview(memory)[len(memory) - table.data_bytes :], {}
    for item in items:
        at = table.tensors[item.name]
        flat = torch.frombuffer(data[at.start : at.stop], dtype=item.dtype) if item.nbytes else None
        tensors[item.name] = (
            torch.empty(item.shape, dtype=item.dtype) if flat is None else flat.view(item.shape)
        )
    return tensors


def _named(groups: list[list[Item]], taken: Collection[str]) -> Files:
    """As Hugging Face numbers them, and with `.new` where such a name is taken."""
    files = {}
    for number, group in enumerate(groups, 1):
        stem = f"model-{number:05}-of-{len(groups):05}"
        while f"{stem}.safetensors" in taken:
            stem += ".new"
        files[f"{stem}.safetensors"] = group
    return files


def _write_json(path: Location, value: Any) -> None:
    text = f"{json.dumps(value, indent=2)}\n".encode()
    with creating(path, len(text)) as file:
        file.write(text)
