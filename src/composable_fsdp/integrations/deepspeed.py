"""Go on from a checkpoint of DeepSpeed's ZeRO. Its own converter goes first, and it is not imported here."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._checkpoint import LoadResult, load_sharded_state_dict
from .._checkpoint.foreign import way_in
from .._checkpoint.group import CheckpointGroup
from .._checkpoint.locations import local_path_of, names_in
from .._checkpoint.model import ModelState
from .._checkpoint.pickled import load_pickled
from .._errors import CheckpointError, listing
from ._by_name import require_keys, stage_optimizer

__all__ = ["load_universal"]

_MOMENTS = "exp_avg", "exp_avg_sq"


def load_universal(
    path: str | os.PathLike[str], model: nn.Module, optimizer: torch.optim.Optimizer | None = None
) -> LoadResult:
    """Load what `python -m deepspeed.checkpoint.ds_to_universal` wrote. All the model's ranks must call this.

    The model gets the float32 master weights. Each rank reads only its shards, and no pickled code runs.

    Args:
        path: The converter's output folder, from stage 1, 2 or 3 of ZeRO and any world size.
        model: Sharded in any way, or plain.
        optimizer: torch's `Adam` or `AdamW`. It gets the moments and the count of steps, and keeps its own
            settings, the learning rate among them.

    Returns:
        As `extra`, DeepSpeed's `global_steps`, `global_samples` and `lr_scheduler`. Frozen weights that it
        was told not to save are in `missing_keys`.

    Raises:
        CheckpointError: On all ranks, before the model or the optimizer changes.
    """
    group = CheckpointGroup(model, "load_universal", only_reading=True)

    def stage() -> tuple[dict[str, Any], Callable[[], None], dict[str, Any]]:
        folder, state = local_path_of(path), ModelState(model, group)
        if "zero" not in (names := names_in(folder)):
            raise CheckpointError(f"{folder} is not a universal checkpoint. {way_in(names) or ''}")
        engines = _engine_states(folder)
        weights = _weights(folder, engines, state)
        missing, unexpected = state.match(weights)
        optional = set(state.frozen()) - set(state.uninitialized(missing))
        require_keys([key for key in missing if key not in optional], unexpected)
        state.refuse_untied(weights)
        apply = (lambda: None) if optimizer is None else _stage_adam(folder, state, optimizer)
        return weights, apply, engines[0]

    weights, apply, engine = group.do(stage)
    missing = load_sharded_state_dict(model, weights, strict=False).missing_keys
    group.do(apply)
    extra = {key: engine.get(key) for key in ("global_steps", "global_samples", "lr_scheduler")}
    return LoadResult(extra=extra, missing_keys=missing)


class _Inert:
    """Takes the place of DeepSpeed's own objects, such as its loss scaler."""

    def __init__(self, *args: object) -> None:
        pass


def _load(path: Path) -> Any:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing.")
    unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(_Inert, name) for name in unknown]):
        return load_pickled(path)


def _engine_states(folder: Path) -> list[dict[str, Any]]:
    """What the engine saved beside the optimizer: once, or under stage 3 on each rank."""
    count = len(names := [name for name in names_in(folder) if name.endswith("_model_states.pt")])
    for expected in (
        ["mp_rank_00_model_states.pt"],
        [f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(count)],
    ):
        if names and set(names) == set(expected):
            first = _load(folder / expected[0])
            others = expected[1:] if first.get("frozen_param_fragments") else []
            return [first, *(_load(folder / name) for name in others)]
    raise CheckpointError(
        f"{folder} is incomplete, or is from tensor, pipeline or expert parallelism. Its files of model "
        f"states are: {listing(names) or 'none'}."
    )


def _full(path: Path, like: Tensor | None) -> Tensor:
    """Stage 3 leaves its tensors flat, and the others put them in a dict."""
    saved = load_pickled(path)
    tensor: Tensor = saved["param"] if isinstance(saved, dict) else saved
    is_flat = like is not None and tensor.shape == (like.numel(),)
    return tensor.view(like.shape) if like is not None and is_flat else tensor


def _weights(folder: Path, engines: list[dict[str, Any]], model: ModelState) -> dict[str, Any]:
    first = engines[0]
    weights = dict(first["module"])  # It has the buffers. Its parameters are rounded, or empty under stage 3.
    for name, shape in (first.get("frozen_param_shapes") or {}).items():
        pieces = [engine["frozen_param_fragments"][name].flatten() for engine in engines]
        weights[name] = torch.cat(pieces)[: shape.numel()].view(shape)
    for name in (name for shapes in first["param_shapes"] for name in shapes):
        weights[name] = _full(folder / "zero" / name / "fp32.pt", model.values.get(name))
    for name, source in (first.get("shared_params") or {}).items():
        weights[name] = weights[source]
    return weights


def _stage_adam(folder: Path, model: ModelState, optimizer: Any) -> Callable[[], None]:
    if not isinstance(optimizer, torch.optim.Adam) or any(g["amsgrad"] for g in optimizer.param_groups):
        raise CheckpointError(
            f"DeepSpeed's converter keeps the state of Adam or AdamW without amsgrad, which does not fit "
            f"this {type(optimizer).__name__}. Leave the optimizer out to load only the weights."
        )
    zero, state = folder / "zero", {}
    trained = [name for name in names_in(zero) if (zero / name / "exp_avg.pt").is_file()]
    if not trained:
        raise CheckpointError(
            f"{folder} has no state of Adam. Leave the optimizer out to load only the weights."
        )
    is_counted = (zero / trained[0] / "step.pt").is_file()
    common = None if is_counted else _common_step(zero)
    for name in trained:
        step = load_pickled(zero / name / "step.pt") if is_counted else common
        moments = {key: _full(zero / name / f"{key}.pt", model.values.get(name)) for key in _MOMENTS}
        state[name] = {"step": torch.tensor(float(step)), **moments}  # type: ignore[arg-type]
    return stage_optimizer(model, optimizer, state, None)


def _common_step(zero: Path) -> float:
    """Stage 3 counts steps for flat groups of parameters."""
    saved = _load(zero / "optimizer_state.pt").get("optimizer_state_dict", {})
    steps = {float(entry["step"]) for entry in saved.get("state", {}).values() if "step" in entry}
    if len(steps) != 1:
        raise CheckpointError(f"{zero} does not give one count of Adam's steps, but {sorted(steps)}.")
    return steps.pop()
