"""Streams a checkpoint's weights into the files that other programs read."""

import contextlib
import copy
import functools
import json
import mmap
import os
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from .._errors import CheckpointError, listing
from .contents import Computed, Contents, refuse_adapter_beside
from .libraries import ADAPTER_CONFIG, CONFIG, PEFT, TRANSFORMERS, Naming
from .locations import Location, creating, exists, is_dir, make_parents, names_in, sync_folder
from .merging import parameters_apart
from .reader import Checkpoint, Saved
from .remote import RemotePath
from .streaming import in_buckets
from .tensorfile import BLOCK, CODES, Item, TensorFile, bytes_of, write_file
from .values import dtype_name

Counting = Callable[[Iterable[memoryview]], Iterable[memoryview]]
"""Passes the output on, and may count it."""
Files = dict[str, list[Item]]

_DRAFT = "weights.safetensors"


class Export:
    """Output is built under another name, and renamed once it is complete."""

    def __init__(
        self, checkpoint: Checkpoint, contents: Contents, dtype: torch.dtype | None, *, replace: bool
    ) -> None:
        self._checkpoint, self._contents, self._dtype, self._replace = checkpoint, contents, dtype, replace
        self._state = contents.state
        self.tensors = {
            key: value for key, value in self._state.items() if isinstance(value, Saved | Computed)
        }
        stored = {key: value for key, value in self.tensors.items() if isinstance(value, Saved)}
        if packed := [key for key, saved in stored.items() if saved.quantized]:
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
        self.per_rank = [key for key, saved in stored.items() if saved.name in differing]
        self.kept_configs: list[str] = []
        """Those that were in the folder already, and are not the model's."""
        checkpoint.expect((saved, None) for saved in stored.values())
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
            write_file(scratch / _DRAFT, items, checksums=False)
            os.replace(scratch / _DRAFT, out)

    def to_torch(self, out: Location, counting: Counting) -> None:
        """`torch.save` wants all tensors at once, so they are mapped from a file and never held."""
        if isinstance(out, RemotePath):
            raise CheckpointError(f"A {out.suffix} file is made on a disk. To a URL, write safetensors.")
        items = self._items(counting)
        self._refuse_to_replace([out] * exists(out))
        with self._scratch(out.parent) as scratch:
            write_file(scratch / _DRAFT, items, checksums=False)
            mapped = _map(scratch / _DRAFT, items)
            first = {tensor: key for key, tensor in reversed(self.tensors.items())}  # Ties stay ties.
            state = OrderedDict(
                (key, mapped[first[value]] if key in mapped else value) for key, value in self._state.items()
            )
            with open(scratch / "model.pt", "wb") as file:
                torch.save(state, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(scratch / "model.pt", out)

    def to_folder(self, out: Location, counting: Counting, most_bytes: int) -> None:
        """Other files that are there, such as a tokenizer's, stay as they are."""
        if exists(out) and not is_dir(out):
            raise CheckpointError(f"{out} is a file. To write one, end its name in .safetensors or .pt.")
        if out == self._checkpoint.folder:
            raise CheckpointError(f"{out} is the checkpoint itself. Write somewhere else.")
        naming, names, items = self._contents.naming, names_in(out), self._portable_items(counting)
        if naming.has_index:
            refuse_adapter_beside(out, names)
        elif naming == PEFT and any(map(TRANSFORMERS.matches, names)):
            raise CheckpointError(
                f"{out} holds a whole model, which from_pretrained would take for the adapter's base. Write "
                "the adapter into another folder."
            )
        old = sorted(filter(naming.matches, names), key=lambda name: name != naming.index)
        self._refuse_to_replace([out / name for name in old])
        configs = self._configs_for(out, names)
        groups = list(in_buckets(items, lambda item: item.nbytes, most_bytes)) or [[]]

        def files(taken: Collection[str]) -> Files:
            return _named(naming, groups, taken) if naming.has_index else {naming.single: items}

        if isinstance(out, RemotePath):
            return self._replace_in_store(out, files(old), configs, old)
        with self._scratch(out if exists(out) else out.parent) as scratch:
            (built := scratch / "model").mkdir()
            self._write_folder(built, files(()), configs)
            sync_folder(built)
            if not exists(out):
                return os.rename(built, out)
            # What a reader opens goes first and comes last, so that none meets a mix of old and new files.
            for name in old:
                (out / name).unlink()
            for name in sorted(os.listdir(built), key=lambda name: name in (naming.index, naming.single)):
                os.replace(built / name, out / name)

    def _configs_for(self, out: Location, names: list[str]) -> dict[str, Any]:
        """A config that the folder has already stays, unless the export may replace files."""
        configs = copy.deepcopy(self._contents.configs)
        if self._dtype and CONFIG in configs and self._contents.naming == TRANSFORMERS:
            config = configs[CONFIG]
            config["torch_dtype" if "torch_dtype" in config else "dtype"] = dtype_name(self._dtype)
        if ADAPTER_CONFIG in configs and ADAPTER_CONFIG in names:
            self._refuse_to_replace([out / ADAPTER_CONFIG])
        if self._replace:
            return configs
        there = [name for name in configs if name in names]
        self.kept_configs = [name for name in there if not _holds(out / name, configs[name])]
        return {name: config for name, config in configs.items() if name not in there}

    def _replace_in_store(
        self, out: RemotePath, files: Files, configs: dict[str, Any], old: list[str]
    ) -> None:
        """A store has no rename. So the new files go beside the old ones, and the index switches over."""
        out.mkdir()
        self._write_folder(out, files, configs)
        naming = self._contents.naming
        stale = set(old) - {naming.index, *files}
        for name in sorted(stale, key=lambda name: name != naming.single):  # which readers prefer
            (out / name).unlink()

    def _write_folder(self, folder: Location, files: Files, configs: dict[str, Any]) -> None:
        for name, items in files.items():
            write_file(folder / name, items, checksums=False, metadata=self._contents.metadata)
        for name, config in configs.items():
            _write_json(folder / name, config)
        if self._contents.naming.has_index:
            file_of = {item.name: name for name, items in files.items() for item in items}
            index = {"metadata": {"total_size": self.nbytes}, "weight_map": file_of}
            _write_json(folder / self._contents.naming.index, index)


def _pieces(tensor: Saved | Computed) -> Iterator[torch.Tensor]:
    step = BLOCK // tensor.dtype.itemsize
    if isinstance(tensor, Computed):
        yield from tensor.full().reshape(-1).split(step)
        return
    for start in range(0, tensor.stored.numel, step):
        yield tensor.read(start, (min(step, tensor.stored.numel - start),))


def _chunks(key: str, tensor: Saved | Computed, dtype: torch.dtype) -> Iterator[memoryview]:
    for piece in _pieces(tensor):
        cast = piece.to(dtype)
        narrows = cast is not piece and torch.finfo(dtype).max < torch.finfo(piece.dtype).max / 2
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


def _named(naming: Naming, groups: list[list[Item]], taken: Collection[str]) -> Files:
    """As Hugging Face numbers them, and with `.new` where such a name is taken."""
    files = {}
    for number, group in enumerate(groups, 1):
        stem = naming.part(number, len(groups))
        while f"{stem}.safetensors" in taken:
            stem += ".new"
        files[f"{stem}.safetensors"] = group
    return files


def _holds(path: Location, value: Any) -> bool:
    try:
        return bool(json.loads(path.read_bytes()) == value)
    except ValueError:
        return False


def _write_json(path: Location, value: Any) -> None:
    text = f"{json.dumps(value, indent=2)}\n".encode()
    with creating(path, len(text)) as file:
        file.write(text)
