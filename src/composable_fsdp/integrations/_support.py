"""What the integrations share."""

import contextlib
import functools
import importlib.util
import inspect
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from .._api.sharding import fully_shard
from .._api.summon import summon_full_params
from .._api.training import units_of
from .._checkpoint.group import CheckpointGroup, attempt, verdict
from .._checkpoint.locations import local_path_of
from .._errors import CheckpointError, ShardingError
from .._tensor.sharded import ShardedTensor


def require(library: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise ModuleNotFoundError(
            f"composable_fsdp.integrations.{library} needs {library}: pip install {library}", name=library
        )


def shard_options(given: object, **defaults: Any) -> dict[str, Any]:
    """Keywords for a later `fully_shard`. A misspelt one is refused now, before a model is loaded."""
    if not isinstance(given, Mapping):
        raise ShardingError(f"The keywords of fully_shard must come as a dict, not a {type(given).__name__}.")
    known = list(inspect.signature(fully_shard).parameters)[1:]
    if unknown := [name for name in given if name not in known]:
        raise ShardingError(f"fully_shard has no keyword {unknown[0]!r}. It takes: {', '.join(known)}.")
    return {"policy": "auto", **defaults, **given}


def check_ranks(model: nn.Module, world_size: int, remedy: str) -> None:
    """A trainer deals the data out to its own ranks. Were the model's others, they would train apart."""
    sizes = {unit: unit.runtime.comm.size for unit in units_of(model, "A trainer")}
    if parallel := next((unit for unit, size in sizes.items() if size > len(unit.settings.data_ranks)), None):
        raise ShardingError(
            f"{parallel.name} has tensor or expert parallelism, and the trainer would deal a batch of its "
            "own to each rank. Train it in a loop of your own."
        )
    widest = max(sizes.values())
    for unit, size in sizes.items():
        if size != world_size and size in (1, widest):
            raise ShardingError(
                f"{unit.name} is sharded at world size {size}, but the trainer's is {world_size}. {remedy}"
            )


@contextlib.contextmanager
def tables_with_addresses(model: nn.Module) -> Iterator[None]:
    """For code that tells embeddings and heads apart by `data_ptr()`. A sharded one has none."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding) or module is head]
    weights = [p for table in tables for p in table.parameters() if isinstance(p, ShardedTensor)]
    for weight in weights:
        vars(weight)["data_ptr"] = functools.partial(id, weight)
    try:
        yield
    finally:
        for weight in weights:
            vars(weight).pop("data_ptr", None)


def has_adapters(model: nn.Module) -> bool:
    """Whether the model's own `save_pretrained` writes PEFT adapters in place of its weights."""
    model, peft = getattr(model, "_orig_mod", model), sys.modules.get("peft")
    return bool(
        getattr(model, "_hf_peft_config_loaded", False) or (peft and isinstance(model, peft.PeftModel))
    )


@contextlib.contextmanager
def drafting(group: CheckpointGroup, path: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    """The folder `path` and a hidden one in it, which the first rank makes and removes.

    Files are written there first, so that a save that fails leaves the earlier one as it was.
    """
    folder = group.do(lambda: local_path_of(path))
    with contextlib.ExitStack() as stack:

        def begin() -> str:
            if folder.is_file():
                raise CheckpointError(f"{folder} is a file. Give a folder.")
            folder.mkdir(parents=True, exist_ok=True)
            return stack.enter_context(tempfile.TemporaryDirectory(prefix=".saving-", dir=folder))

        yield folder, Path(group.from_first(begin))
    group.do(lambda: None)


def with_full_model(
    group: CheckpointGroup, model: nn.Module, work: Callable[[], object], *, rank0_only: bool = True
) -> None:
    """Run code that expects a plain model. If it raises on any rank, this does on all."""
    with summon_full_params(model, writeback=False, rank0_only=rank0_only):
        report, error = attempt(work)
    report.pop("value", None)
    if problem := verdict(group.api, group.ranks, group.ask(lambda: report)):
        raise CheckpointError(problem) from error


def move_files(draft: Path, folder: Path) -> None:
    for file in sorted(draft.rglob("*")):
        target = folder / file.relative_to(draft)
        if file.is_dir():
            target.mkdir(exist_ok=True)
        else:
            file.replace(target)


def gathered(tensors: Mapping[str, Tensor], *, keep: bool) -> dict[str, Tensor]:
    """Full CPU copies, fetched one at a time. A rank that only takes part in the gathers keeps none."""
    full_tensors = {}
    for key, tensor in tensors.items():
        tensor = tensor.detach()
        full = tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor
        if keep:
            full_tensors[key] = full.to("cpu", copy=full is tensor)
    return full_tensors
