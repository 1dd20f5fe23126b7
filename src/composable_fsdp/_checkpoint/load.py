"""`load_checkpoint`."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._api import arguments
from .._errors import CheckpointError, listing
from .._runtime.units.peers import accept_copies
from . import optimizer as optimizers
from . import progress
from .background import wait_for_saves
from .group import CheckpointGroup
from .history import moment, note_parent
from .locations import Location, PathLike, StorageOptions, location_of
from .merging import Merged, merged_by_load, parameters_apart
from .model import LoadResult, ModelState, refuse_keys
from .optimizer import Optimizers
from .pipeline import keys_of_other_stages
from .reader import Checkpoint, View

_KEPT_BYTES = 32 << 20
"""So much of a rank's weights is fetched from a store once. The rest comes again, once all is checked."""


def load_checkpoint(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
    restore_rng: bool = True,
    storage_options: StorageOptions = None,
) -> LoadResult:
    """Load what `save_checkpoint` wrote, at any world size. All the model's ranks must call this.

    Args:
        path: The checkpoint's folder, or its URL.
        model: Sharded in any way, or plain. If it came from the meta device, it need not be materialized.
        optimizer: One, or a mapping of names to several, as they were saved.
        strict: Refuse missing and unexpected keys, and a load that would merge trained state or leave it to
            an initialiser. A wrong shape is always refused.
        restore_rng: Put back this rank's random generators, if the world size is the same.
        storage_options: For a URL, the arguments of its fsspec file system.

    Raises:
        CheckpointError: On all ranks. Files, keys and shapes are checked before anything changes.
    """
    group = CheckpointGroup(model, "load_checkpoint", only_reading=True)
    group.join_stages(location := functools.partial(location_of, path, storage_options))
    return load(group, location, model, optimizer, strict, restore_rng)


def load(
    group: CheckpointGroup,
    location: Callable[[], Location],
    model: nn.Module,
    optimizer: Optimizers,
    strict: bool = True,
    restore_rng: bool = True,
) -> LoadResult:
    """`location` is called where an error on one rank reaches all."""
    with contextlib.ExitStack() as stack:
        opened: list[Checkpoint] = []

        def find() -> list[Any]:
            flags = arguments.flag("strict", strict), arguments.flag("restore_rng", restore_rng)
            wait_for_saves(None, folder := location())
            opened.append(stack.enter_context(contextlib.closing(Checkpoint(folder))))
            return [opened[0].manifest["id"], list(optimizers.by_name(optimizer)), flags[0]]

        found = group.ask(find)
        if odd := [rank for rank, said in enumerate(found) if said != found[0]]:
            what = "checkpoints" if found[odd[0]][0] != found[0][0] else "arguments"
            raise CheckpointError(
                f"load_checkpoint was given different {what} on rank {group.ranks[0]} and rank "
                f"{group.ranks[odd[0]]}. All ranks must load the same."
            )
        checkpoint, labels = opened[0], optimizers.by_name(optimizer)
        state = group.do(lambda: ModelState(model, group))
        uninitialized = group.do(lambda: _uninitialized_base(checkpoint, state, strict))
        if optimizers.needs_parts(optimizer):
            group.prepare()
            state = group.do(lambda: ModelState(model, group))
        elsewhere = keys_of_other_stages(state, group, labels)
        said = group.ask(lambda: merged_by_load(checkpoint, state, labels))
        merged = Merged(*(list(dict.fromkeys(itertools.chain(*names))) for names in zip(*said, strict=True)))
        merged.trained.sort(key=lambda name: name.startswith("optimizers/"))  # Messages name the first few.
        if strict and merged.trained:
            raise CheckpointError(
                f"{checkpoint.folder} has other values of {listing(merged.trained)} on each rank or mesh, as "
                f"plain experts have, and they fit only the {checkpoint.world_size} ranks and the meshes "
                "that saved them. Load it on those, or pass strict=False to load_checkpoint to give the "
                "ranks that share a parameter the values of the first."
            )
        result, steps = group.do(
            lambda: _stage(checkpoint, state, group, optimizer, elsewhere, strict, restore_rng)
        )
        result.missing_keys.extend(uninitialized)
        if loss := _loss(checkpoint, group, restore_rng, [*merged.trained, *merged.replicas]):
            warnings.warn(loss, stacklevel=3)
        group.do(lambda: [step() for step in steps])
        note_parent(model, checkpoint.folder, checkpoint.manifest["id"], moment())
    return result


def _uninitialized_base(checkpoint: Checkpoint, model: ModelState, strict: bool) -> list[str]:
    """What `trainable_only` left out and has no values here either, so that the first use would draw some."""
    same_size = checkpoint.world_size == len(model.ranks)
    omitted = (checkpoint.view_of(model.rank)[0] if same_size else checkpoint.first).state["omitted"]
    uninitialized = model.uninitialized(omitted) if omitted else []
    if strict and uninitialized:
        raise CheckpointError(
            f"{checkpoint.folder} was saved with trainable_only, and lacks {listing(uninitialized)}, which "
            "came from the meta device and have no values yet. Load the frozen weights first, or pass "
            "strict=False to load_checkpoint to have them initialised."
        )
    return uninitialized


@torch.inference_mode(False)  # or the optimizer could not update its state
def _stage(
    checkpoint: Checkpoint,
    model: ModelState,
    group: CheckpointGroup,
    optimizer: Optimizers,
    elsewhere: set[str],
    strict: bool,
    restore_rng: bool,
) -> tuple[LoadResult, list[Callable[[], None]]]:
    """Read or check everything. Returns the result, and the steps that are left, which can't be refused."""
    share = slice(group.rank, None, group.size) if group.runtime else slice(None)
    for index in range(checkpoint.world_size)[share]:
        checkpoint.file(index)  # so that a lost file is noticed even if nothing in it is needed
    first, same_size = checkpoint.first, checkpoint.world_size == group.size
    own, record = checkpoint.view_of(group.rank) if same_size else (first, None)

    @functools.cache
    def view_of(rank: int) -> View:
        if not same_size or rank == 0:
            return first
        return own if rank == group.rank else checkpoint.view_of(rank)[0]

    holders = {key: model.first_holder(tensor) for key, tensor in model.direct.items()}
    mine = own.model()
    offered = {key: value for key, value in mine.items() if holders.get(key, group.rank) == group.rank}
    for rank in set(holders.values()) - {group.rank}:
        offered |= view_of(rank).model({key for key in holders if holders[key] == rank}.__contains__)
    offered = model.packed(offered)
    missing, unexpected = model.match(offered)
    unexpected = [key for key in unexpected if key not in elsewhere]
    omitted = set(own.state["omitted"])
    missing = [key for key in missing if key not in omitted]
    if strict:
        refuse_keys(missing, unexpected)
        model.refuse_untied(offered)
    named = optimizers.by_name(optimizer).items()
    checkpoint.expect(
        itertools.chain(model.reads(offered), *(optimizers.reads(*each, model, own) for each in named))
    )
    steps = [model.stage(offered, room=_KEPT_BYTES * checkpoint.is_remote)]
    for label, member in named:
        if label not in own.state["optimizers"]:
            if strict:
                held = listing(own.state["optimizers"]) or "none"
                raise CheckpointError(
                    f"{checkpoint.folder} has no optimizer named {label!r}. It has: {held}."
                )
            missing.append(f"optimizers/{label}")
            continue
        staged = optimizers.stage(label, member, model, own, view_of, strict)
        missing += staged.missing
        unexpected += [key for key in staged.unexpected if key not in elsewhere]
        steps.append(staged.apply)
    if strict:
        refuse_keys(missing, unexpected)
    steps.append(lambda: progress.set_backward_passes(own.state["backward_passes"], model))
    unproven = set(parameters_apart(checkpoint, model.parameters)) - set(model.experts())
    loaded = [tensor for key, tensor in model.direct.items() if key in offered and key not in unproven]
    steps.append(lambda: accept_copies(loaded))
    if record and restore_rng:
        generators = own.value(record["random"])
        steps.append(lambda: progress.set_random_state(generators, model, group))
    result = LoadResult(
        extra=first.extra(checkpoint.manifest["extra"], model.parameters),
        rank_extra=record and own.value(record["rank_extra"]),
        missing_keys=missing,
        unexpected_keys=unexpected,
    )
    return result, steps


def _loss(checkpoint: Checkpoint, group: CheckpointGroup, restore_rng: bool, names: list[str]) -> str | None:
    """A warning about what the ranks had of their own and don't get back."""
    if checkpoint.world_size == group.size:
        why, lost = "has parameters that differ between ranks which now share them", []
    else:
        why = f"was saved at world size {checkpoint.world_size} and is loaded at {group.size}"
        lost = ["random state"] * restore_rng + ["rank_extra"] * checkpoint.manifest["has_rank_extra"]
    if names:
        lost.append(f"values of {listing(names)} (all get the first rank's)")
    if not lost:
        return None
    return f"{checkpoint.folder} {why}, so the ranks' own {' and '.join(lost)} can't be restored."
