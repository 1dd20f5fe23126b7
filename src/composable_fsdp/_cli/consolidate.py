"""Join a checkpoint's shards into weights that any program can load.

OUT is a .safetensors file or a .pt file for the state dict, or a folder that the model's library loads:
transformers, diffusers, or PEFT if the model has adapters. It needs no ranks and little memory.
"""

import argparse
import contextlib
import re
import sys
from pathlib import Path

import torch

from .._checkpoint.contents import Contents, SavedModel
from .._checkpoint.export import Export
from .._checkpoint.libraries import CONFIG, GENERATION_CONFIG
from .._checkpoint.locations import Location, is_dir, location_of, names_in
from .._checkpoint.reader import Checkpoint
from .._errors import CheckpointError, listing
from ._progress import Progress, human_bytes, printable

_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "f32", "float"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16", "f16", "half"), torch.float16),
    **dict.fromkeys(("float64", "fp64", "f64", "double"), torch.float64),
}
_OTHER_FORMATS = (".ckpt", ".gguf", ".h5", ".json", ".npz", ".onnx", ".pkl", ".safetensor", ".tar", ".zip")


def _dtype(text: str) -> torch.dtype:
    if (name := text.strip().lower().removeprefix("torch.")) not in _DTYPES:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of float32, bfloat16, float16 and float64")
    return _DTYPES[name]


def _size(text: str) -> int:
    if found := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", text.lower()):
        number, prefix, binary = found.groups()
        if size := int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")):
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 2GiB")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a folder or a URL that save_checkpoint wrote"
    )
    parser.add_argument("out", metavar="OUT", help="NAME.safetensors, NAME.pt, or a folder; it may be a URL")
    parser.add_argument("--dtype", type=_dtype, help="cast floating-point tensors, for example to bfloat16")
    parser.add_argument(
        "--max-shard-size", type=_size, default="5GB", metavar="SIZE", help="of a folder's files (5GB)"
    )
    parser.add_argument("--module", default="", metavar="NAME", help="write only this submodule, such as ema")
    parser.add_argument(
        "--adapter", metavar="NAME", help="the PEFT adapter to write or merge (the active one)"
    )
    parser.add_argument("--merge", action="store_true", help="merge PEFT adapters into the model's weights")
    parser.add_argument("--force", action="store_true", help="replace weights and configs that are at OUT")


def _contents(model: SavedModel, args: argparse.Namespace, folder: Location | None) -> Contents:
    """`folder` is None where a file is written."""
    if args.merge:
        model.chosen_adapters(args.adapter)  # before PEFT is asked for
        try:
            from ..integrations._merged_export import merged_state

            return model.base_in_folder(merged_state(model, args.adapter))
        except ModuleNotFoundError as error:
            raise CheckpointError(f"--merge needs PEFT and the model's library: {error}.") from error
    if folder is None:
        if args.adapter is not None:
            raise CheckpointError("An adapter is written as a folder. Give one as OUT, or pass --merge.")
        return Contents(model.state)
    if model.inner and not model.described and CONFIG in names_in(folder):
        raise CheckpointError(
            f"{folder} has a {CONFIG}, but the checkpoint's names are those of a wrapper, so from_pretrained "
            f"would find no weights. Choose the model in it with --module: {listing(model.inner)}."
        )
    return model.in_folder(args.adapter)


def run(args: argparse.Namespace) -> int:
    out = location_of(args.out)
    is_folder = is_dir(out) or args.out.endswith("/")
    suffix = "" if is_folder else Path(args.out).suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise CheckpointError(
            f"Can't write a {suffix} file. OUT must be NAME.safetensors, NAME.pt or a folder."
        )
    pickled = suffix in (".pt", ".pth", ".bin")
    with contextlib.closing(Checkpoint(args.checkpoint)) as checkpoint:
        model, is_file = SavedModel(checkpoint, args.module), pickled or suffix == ".safetensors"
        contents = _contents(model, args, None if is_file else out)
        export = Export(checkpoint, contents, args.dtype, replace=args.force)
        with Progress("consolidating", export.nbytes) as progress:
            if pickled:
                export.to_torch(out, progress.counting)
            elif suffix == ".safetensors":
                export.to_file(out, progress.counting)
            else:
                export.to_folder(out, progress.counting, args.max_shard_size)
    is_state_dict = contents.state is model.state
    lacks_generation = model.is_older and contents.configs and GENERATION_CONFIG not in names_in(out)
    notes = {
        "Not in a checkpoint of an earlier release, so copy it if the model generates text": (
            [GENERATION_CONFIG] if lacks_generation else []
        ),
        "Left out, since only a .pt file can hold them": [] if pickled else list(export.others),
        "Not in the checkpoint, which has only the trainable parameters": model.omitted * is_state_dict,
        "This is a wrapper's state dict. For a folder that from_pretrained loads, pass --module": (
            model.inner * (not is_file and not model.described)
        ),
        "Left as they were, though they are not the model's (--force replaces them)": export.kept_configs,
        "Left out, since rank 0 does not have them": export.elsewhere,
        "Taken from rank 0, though the ranks' values differ": export.per_rank,
    }
    for note, names in notes.items():
        if names:
            print(f"{note}: {printable(listing(names))}.", file=sys.stderr)
    print(f"Wrote {len(export.tensors)} tensors ({human_bytes(export.nbytes)}) to {printable(str(out))}")
    return 0
