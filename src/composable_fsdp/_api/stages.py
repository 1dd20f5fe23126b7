"""Marks the modules that are stages of a pipeline, for what spans them all: norms, overflows, checkpoints."""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from .._errors import RankMismatchError, ShardingError
from .._runtime.optim.optimizers import params_of
from .._runtime.runtime import Runtime
from .._runtime.setup.runtimes import runtime_for
from .._runtime.units.lookup import unit_at, units_in
from .._tensor.clipping import combine_norms
from .._torch.modules import never_compiled, parameters_of
from .._torch.pipelining import SPLIT_BACKWARD_IS_SOUND, watch_stages

STAGE, IN_STAGE = "_fsdp_stage", "_fsdp_in_stage"
_marked: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class Stage(NamedTuple):
    """The mark on a stage's modules. It holds only plain values, which a deep copy takes along."""

    number: int
    of: int
    """How many stages the pipeline has."""
    holders: int
    """How many of its modules have parameters."""
    ranks: tuple[int, ...]
    """The ranks that pass each other activations."""

    def runtime(self) -> Runtime:
        """Collective the first time."""
        return runtime_for(self.ranks, torch.device("cpu"), None)


def watch_pipelines() -> None:
    """From now on the module of each of torch's stages, and so of ours, gets its mark."""
    watch_stages(_mark_stage, _may_split_backward)


def _mark_stage(stage: Any) -> None:
    """`stage` is one of `torch.distributed.pipelining`."""
    root, ranks = stage.submod, dist.get_process_group_ranks(stage.group or dist.group.WORLD)
    if not isinstance(root, nn.Module):
        return
    holders = [module for module in root.modules() if parameters_of(module)]
    vars(root)[STAGE] = mark = Stage(stage.stage_index, stage.num_stages, len(holders), tuple(sorted(ranks)))
    for module in holders:
        vars(module)[IN_STAGE] = mark
    _marked.add(root)


def _may_split_backward(stage: Any) -> bool:
    """Whether `stage` may split its backward, which then writes to `.grad` itself.

    That works only on weights that torch's schedules have unsharded, as they do for a module of the `fsdp2`
    adapter.
    """
    if unit := unit_at(stage.submod):
        return SPLIT_BACKWARD_IS_SOUND and unit.settings.facade is not None
    return next(units_in(stage.submod), None) is None


def stages_in(model: nn.Module) -> list[Stage]:
    """The stages whose own module is in `model`, or all of whose parameters are."""
    marks = list(map(vars, model.modules()))
    inside = Counter([each[IN_STAGE] for each in marks if IN_STAGE in each])
    covered = (stage for stage, count in inside.items() if count == stage.holders)
    return sorted({*covered, *(each[STAGE] for each in marks if STAGE in each)})


def touches_a_stage(model: nn.Module) -> bool:
    """Whether any module in it belongs to a stage that has been made."""
    return any(IN_STAGE in vars(module) for module in model.modules())


def is_list_of_stages(model: nn.Module) -> bool:
    return type(model) is nn.ModuleList and all(STAGE in vars(part) for part in model)


def require_all(api: str, found: int, stage: Stage, error: type[ShardingError]) -> None:
    if found != stage.of:
        raise error(
            f"{api} was given {found} of the pipeline's {stage.of} stages. Pass all of this rank's in one "
            "call, as an nn.ModuleList."
        )


def norm_of_pipeline(own: Tensor, order: float, stages: Sequence[Stage], device: torch.device) -> Tensor:
    """Collective. `own` is the norm of this rank's `stages`."""
    runtime, doing = stages[0].runtime(), "clipping the gradients of a pipeline"
    said = runtime.exchange(doing, [len(stages), own.dtype == torch.float64])
    counts, are_double = zip(*said, strict=True)
    require_all("clip_grad_norm_", sum(counts), stages[0], ShardingError)
    sent = own.double() if any(are_double) else own
    return combine_norms(runtime.stack(runtime.everyone(device), sent, doing), order).to(own.dtype)


@never_compiled
def share_overflow(scaler: torch.amp.GradScaler, optimizer: Optimizer, flags: list[Tensor]) -> None:
    """Collective for an optimizer of a pipeline's stages. An overflow in one makes them all skip the step."""
    if not _marked:
        return
    stepped = set(map(id, params_of(optimizer)))
    roots = [root for root in _marked if not stepped.isdisjoint(map(id, root.parameters()))]
    if not roots:
        return
    stages = sorted({vars(root)[STAGE] for root in roots})
    mine = [len(stages), scaler.get_scale(), any(flag.item() for flag in flags)]
    said = stages[0].runtime().exchange("looking for an overflow in a pipeline's gradients", mine)
    counts, scales, overflows = zip(*said, strict=True)
    if sum(counts) != stages[0].of:
        raise ShardingError(
            f"GradScaler was given optimizers of {sum(counts)} of the pipeline's {stages[0].of} stages, so "
            "some could step while others skip. Give all of a rank's stages to one optimizer."
        )
    if len(set(scales)) > 1:
        raise RankMismatchError(
            f"The GradScalers of a pipeline's ranks {stages[0].ranks} have the scales {scales}, but one loss "
            "scales all gradients. Make, load and update the scaler alike on every rank."
        )
    if any(overflows):
        for flag in flags:
            flag.fill_(1)
