"""`save_checkpoint`."""

import functools
import socket
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple, overload

from torch import nn

from .._api import arguments
from .._errors import CheckpointError
from .._runtime.optim.optimizers import in_parts
from . import manifest
from .background import Background, wait_for_saves
from .folder import Draft, sweep
from .group import CheckpointGroup
from .locations import Location, PathLike, StorageOptions, location_of
from .model import ModelState
from .optimizer import Optimizers, by_name
from .remote import RemotePath
from .snapshot import Snapshot
from .staging import Staging
from .tensorfile import write_file
from .writers import Writers


class Series(NamedTuple):
    """What a manager adds to a save."""

    staging: Staging
    before_begin: Callable[[Writers], dict[str, Any]]
    """On the first rank. It returns more fields for the manifest."""
    after_commit: Callable[[str, Writers], None]
    """On the first rank. It is given the save's identity."""


@overload
def save_checkpoint(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    rank_extra: Any = None,
    trainable_only: bool = False,
    blocking: Literal[True] = True,
    storage_options: StorageOptions = None,
) -> None: ...


@overload
def save_checkpoint(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    rank_extra: Any = None,
    trainable_only: bool = False,
    blocking: Literal[False],
    storage_options: StorageOptions = None,
) -> Future[None]: ...


@overload
def save_checkpoint(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    rank_extra: Any = None,
    trainable_only: bool = False,
    blocking: bool,
    storage_options: StorageOptions = None,
) -> Future[None] | None: ...


def save_checkpoint(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: Any = None,
    rank_extra: Any = None,
    trainable_only: bool = False,
    blocking: bool = True,
    storage_options: StorageOptions = None,
) -> Future[None] | None:
    """Save to a folder that all ranks share, or to a URL. All must call this, and each writes its shards.

    Whatever happens, `path` holds the whole old checkpoint or the whole new one.

    Args:
        path: A new or empty folder, or a checkpoint to replace.
        model: Sharded, replicated or plain.
        optimizer: One, or a mapping of names to several.
        extra: The first rank's, such as the step and a scheduler's state dict. It comes back on all ranks.
            It may hold sharded tensors, such as an average of the weights, which every rank must then pass.
        rank_extra: Each rank's own, such as its place in the data.
        trainable_only: Leave out frozen parameters.
        blocking: If False, return a future once the state is copied to host memory.
        storage_options: For a URL, the arguments of its fsspec file system.

    Raises:
        CheckpointError: On all ranks, with the rank that failed and the cause.
    """
    location = functools.partial(location_of, path, storage_options)
    return save(location, model, optimizer, extra, rank_extra, trainable_only, blocking)


def save(
    location: Callable[[], Location],
    model: nn.Module,
    optimizer: Optimizers,
    extra: Any,
    rank_extra: Any,
    trainable_only: bool,
    blocking: bool,
    series: Series | None = None,
) -> Future[None] | None:
    """`location` is called where an error on one rank reaches all."""
    group = CheckpointGroup(model, "save_checkpoint")
    group.prepare_to_save()
    group.join_stages(location)

    def look() -> tuple[Any, Snapshot]:
        arguments.flag("blocking", blocking)
        group.refuse_half_a_step()
        if in_parts:
            raise CheckpointError("An optimizer is in the middle of its step. Save between two steps.")
        folder, snapshot = location(), Snapshot(ModelState(model, group), group)
        wait_for_saves(group.runtime, folder)
        snapshot.take(by_name(optimizer), extra, rank_extra, arguments.flag("trainable_only", trainable_only))
        for runtime in group.runtimes:
            runtime.schedule.checks.hurry()
        return folder, snapshot

    folder, snapshot = group.do(look)
    snapshot.divide()
    group.do(snapshot.compare_optimizer_state)

    writers, of_series = Writers(group.ranks), {}

    def begin() -> list[Any]:
        if series:
            of_series.update(series.before_begin(writers))
        draft = Draft.begin(folder, writers)
        return [draft.identity, draft.is_new, str(folder), socket.gethostname(), blocking]

    identity, is_new, first_path, first_host, first_blocks = group.from_first(begin)
    draft = Draft(folder, identity, is_new)

    def get_ready() -> Any:
        if group.rank:
            draft.require_visible(first_path, first_host)
        if blocking != first_blocks:
            raise CheckpointError(f"blocking is {blocking} here, and {first_blocks} on the first rank.")
        fields = {} if group.rank else snapshot.fields() | of_series
        staging = None if blocking else series.staging if series else Staging()
        return snapshot.items(staging), fields, None if blocking else Background(group, draft)

    def write() -> tuple[int, str]:
        try:
            return write_file(draft.file_of(group.rank), items, checksums=True)
        except OSError as error:
            raise CheckpointError(f"Writing to {folder} failed: {error}") from error
        finally:
            items.clear()

    def commit(written: list[Any]) -> None:
        files = [
            {"name": draft.file_of(rank).name, "bytes": size, "header_sha256": digest}
            for rank, (size, digest) in enumerate(written)
        ]
        draft.commit(manifest.to_text({"id": identity, "world_size": group.size, "files": files, **fields}))
        if series:
            series.after_commit(identity, writers)

    try:
        items, fields, background = group.do(get_ready)
        if background:
            return background.start(write, commit)  # type: ignore[no-any-return]
        written = group.ask(write)
        group.from_first(lambda: commit(written))
        group.from_first(lambda: sweep(folder))
    except BaseException as error:
        # Unless all ranks failed together, an upload may yet arrive. The pending file marks it as debris.
        may_be_uploading = isinstance(folder, RemotePath) and not isinstance(error, CheckpointError)
        if group.rank == 0 and not (may_be_uploading and group.size > 1):
            draft.abandon()
        raise
    return None
