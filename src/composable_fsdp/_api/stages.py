"""The mark of a module that is one stage of a pipeline, for what spans all stages: norms and checkpoints."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._errors import ShardingError
from .._runtime.runtime import Runtime
from .._runtime.setup.runtimes import runtime_for
from .._tensor.reductions import combine_norms
from .._tensor.sharded import ShardedTensor
from .._torch.modules import parameters_of

_STAGE, _IN_STAGE = "_fsdp_stage", "_fsdp_in_stage"


class Stage(NamedTuple):
    """Plain values, which a deep copy takes along."""

    number: int
    of: int
    """How many stages the pipeline has."""
    holders: int
    """How many of its modules have parameters."""
    ranks: tuple[int, ...]
    """Those that pass each other activations."""

    def runtime(self) -> Runtime:
        """Collective the first time."""
        return runtime_for(self.ranks, torch.device("cpu"), None)


def mark_stage(root: nn.Module, number: int, of: int, ranks: tuple[int, ...]) -> None:
    holders = [module for module in root.modules() if parameters_of(module)]
    vars(root)[_STAGE] = stage = Stage(number, of, len(holders), ranks)
    for module in holders:
        vars(module)[_IN_STAGE] = stage
    for param in root.parameters():
        if isinstance(param, ShardedTensor):
            param._sharding.in_pipeline = True


def stages_in(model: nn.Module) -> list[Stage]:
    """Those whose own module is in `model`, or all of whose parameters are."""
    marks = [vars(module) for module in model.modules()]
    inside = Counter(each[_IN_STAGE] for each in marks if _IN_STAGE in each)
    covered = (stage for stage, count in inside.items() if count == stage.holders)
    return sorted({*covered, *(each[_STAGE] for each in marks if _STAGE in each)})


def is_list_of_stages(model: nn.Module) -> bool:
    return type(model) is nn.ModuleList and all(_STAGE in vars(part) for part in model)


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
