"""`load_checkpoint`."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .._api import arguments
from .._errors import CheckpointError
from . import manifest, progress
from . import optimizer as optimizers
from .background import wait_for_saves
from .model import LoadResult, ModelState, listing, plain_name, refuse_keys
from .optimizer import Optimizers
from .reader import Checkpoint, View
from .save import PathLike
from .team import Team


def load_checkpoint(
    path: PathLike,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
    restore_rng: bool = True,
) -> LoadResult:
    """Load what `save_checkpoint` wrote, at any world size. All the model's ranks must call this.

    Args:
        path: The checkpoint's folder.
        model: Sharded in any way, or plain. If it came from the meta device, it need not be filled.
        optimizer: One, or a mapping of names to several, as they were saved.
        strict: Refuse missing and unexpected keys. A wrong shape is always refused.
        restore_rng: Put back this rank's random generators, if the world size is the same.

    Raises:
        CheckpointError: On all ranks. Files, keys and shapes are checked before anything changes.
    """
    team = Team(model, "load_checkpoint", only_reading=True)
    with contextlib.ExitStack() as stack:
        opened: list[Checkpoint] = []

        def find() -> list[Any]:
            flags = arguments.flag("strict", strict), arguments.flag("restore_rng", restore_rng)
            wait_for_saves(None, manifest.path_of(path))
            opened.append(stack.enter_context(contextlib.closing(Checkpoint(path))))
            return [opened[0].manifest["id"], list(optimizers.by_name(optimizer)), flags[0]]

        found = team.ask(find)
        if odd := [rank for rank, said in enumerate(found) if said != found[0]]:
            what = "checkpoints" if found[odd[0]][0] != found[0][0] else "arguments"
            raise CheckpointError(
                f"load_checkpoint was given different {what} on rank {team.ranks[0]} and rank "
                f"{team.ranks[odd[0]]}. All ranks must load the same."
            )
        result, steps = team.do(
            lambda: _stage(opened[0], ModelState(model, team), team, optimizer, strict, restore_rng)
        )
        if opened[0].world_size != team.size and (lost := _losses(opened[0], model, restore_rng)):
            warnings.warn(
                f"{opened[0].folder} was saved at world size {opened[0].world_size} and is loaded at "
                f"{team.size}, so the ranks' own {' and '.join(lost)} can't be restored.",
                stacklevel=2,
            )
        team.do(lambda: [step() for step in steps])
    return result


def _stage(
    checkpoint: Checkpoint,
    model: ModelState,
    team: Team,
    optimizer: Optimizers,
    strict: bool,
    restore_rng: bool,
) -> tuple[LoadResult, list[Callable[[], None]]]:
    """Read or check everything, and return the steps that are left, which can't be refused."""
    share = slice(team.rank, None, team.size) if team.runtime else slice(None)
    for index in range(checkpoint.world_size)[share]:
        checkpoint.file(index)  # so that a lost file is noticed even if nothing in it is needed
    first, same_size = checkpoint.first, checkpoint.world_size == team.size
    own, record = checkpoint.view_of(team.rank) if same_size else (first, None)

    def view_for(tensor: Tensor | None) -> View:
        return first if tensor is not None and model.is_common(tensor) else own

    common = {key for key, tensor in model.direct.items() if model.is_common(tensor)}
    offered = own.model(lambda key: key not in common) | first.model(common.__contains__)
    missing, unexpected = model.match(offered)
    omitted = set(own.state["omitted"])
    missing = [key for key in missing if key not in omitted]
    if strict:
        refuse_keys(missing, unexpected)
    steps = [model.stage(offered)]
    for label, member in optimizers.by_name(optimizer).items():
        if label not in own.state["optimizers"]:
            if strict:
                held = listing(own.state["optimizers"]) or "none"
                raise CheckpointError(
                    f"{checkpoint.folder} has no optimizer named {label!r}. It has: {held}."
                )
            missing.append(f"optimizers/{label}")
            continue
        staged = optimizers.stage(label, member, model, view_for, strict)
        missing, unexpected = missing + staged.missing, unexpected + staged.unexpected
        steps.append(staged.apply)
    if strict:
        refuse_keys(missing, unexpected)
    steps.append(lambda: progress.set_backward_passes(own.state["backward_passes"], model))
    if record and restore_rng:
        generators = own.value(record["random"])
        steps.append(lambda: progress.set_random_state(generators, model, team))
    result = LoadResult(
        extra=first.value(checkpoint.manifest["extra"]),
        rank_extra=record and own.value(record["rank_extra"]),
        missing_keys=missing,
        unexpected_keys=unexpected,
    )
    return result, steps


def _losses(checkpoint: Checkpoint, model: nn.Module, restore_rng: bool) -> list[str]:
    """What does not come back at another world size."""
    lost = ["random state"] * restore_rng + ["rank_extra"] * checkpoint.manifest["has_rank_extra"]
    differing = set(checkpoint.manifest["per_rank"])
    names = [plain_name(name) for name, _ in model.named_parameters()]
    if names := [name for name in names if f"model/{name}" in differing]:
        lost.append(f"values of {listing(names)} (all get the first rank's)")
    return lost
