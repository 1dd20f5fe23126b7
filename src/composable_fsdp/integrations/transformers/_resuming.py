"""Reads the checkpoints of a `Trainer` that had FSDP or DeepSpeed turned on."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.optim import Optimizer

from ..._checkpoint import load_sharded_state_dict
from ..._checkpoint.adapters import adapter_keys, is_peft_model
from ..._checkpoint.foreign import way_in
from ..._checkpoint.group import CheckpointGroup
from ..._checkpoint.locations import names_in
from ..._checkpoint.model import ModelState, plain_name
from ..._checkpoint.pickled import load_pickled
from ..._errors import CheckpointError
from ..._tensor.sharded import ShardedTensor, wrap
from .._by_name import require_keys, stage_optimizer
from ..deepspeed import load_universal

_FSDP_WEIGHTS = "pytorch_model_fsdp.bin", "pytorch_model_fsdp_0"
"""As a full state dict, and as a sharded one."""
_FSDP_OPTIMIZER = "optimizer.bin", "optimizer_0"
_UNIVERSAL = "latest_universal"
"""The file in which DeepSpeed's converter names its output."""


def is_foreign(checkpoint: Path) -> bool:
    """Whether FSDP or DeepSpeed wrote it. The plain Trainer would go on without the optimizer's state."""
    return way_in(names_in(checkpoint)) is not None


def load_foreign(checkpoint: Path, model: nn.Module, optimizer: Optimizer | None) -> None:
    """The weights, and the optimizer's state if one is given. All ranks must call this."""
    group, names = CheckpointGroup(model, "ShardedTrainer", only_reading=True), names_in(checkpoint)
    if _UNIVERSAL in names:
        load_universal(checkpoint / (checkpoint / _UNIVERSAL).read_text().strip(), model, optimizer)
        return

    def stage() -> tuple[dict[str, Any], Callable[[], None]]:
        found = [[name for name in kinds if name in names] for kinds in (_FSDP_WEIGHTS, _FSDP_OPTIMIZER)]
        if not found[0]:
            raise CheckpointError(f"{checkpoint} can't be resumed as it is. {way_in(names)}")
        state = ModelState(model, group)
        weights = _fsdp_weights(checkpoint / found[0][0], state)
        if optimizer is None:
            return weights, lambda: None
        if not found[1]:
            raise CheckpointError(f"{checkpoint} has no optimizer state: {' or '.join(_FSDP_OPTIMIZER)}.")
        saved = _read(checkpoint / found[1][0], lambda path: state.values.get(plain_name(path[-2])))
        groups = saved["param_groups"]
        groups = list(groups.values()) if isinstance(groups, Mapping) else groups
        return weights, stage_optimizer(state, optimizer, saved.get("state", {}), groups)

    weights, apply = group.do(stage)
    load_sharded_state_dict(model, weights, strict=False)
    group.do(apply)


def _fsdp_weights(path: Path, state: ModelState) -> dict[str, Any]:
    """Of a model with adapters the Trainer saves the active one, under the names of PEFT's files."""
    model: Any = getattr(state.model, "_orig_mod", state.model)
    keys = adapter_keys(model, model.active_adapter, state.values) if is_peft_model(model) else {}

    def key_of(name: str) -> str:
        return keys.get(plain_name(name), plain_name(name))

    saved = _read(path, lambda place: state.values.get(key_of(place[-1])))
    weights = state.packed({key_of(name): value for name, value in saved.items()})
    missing, unexpected = state.match(weights)
    require_keys([key for key in missing if not keys or key in keys.values()], unexpected)
    state.refuse_untied(weights)
    return weights


def _read(path: Path, like: Callable[[tuple[str, ...]], Any]) -> dict[str, Any]:
    """A file of full tensors, or a folder of `torch.distributed.checkpoint`.

    From a folder, each tensor is read into shards if `like` gives a sharded one for its place in the dict.
    """
    if path.is_file():
        return dict(load_pickled(path))
    reader = dcp.FileSystemReader(path)
    metadata = reader.read_metadata()
    places = {key: tuple(map(str, place)) for key, place in metadata.planner_data.items()}
    flat = {key: _room_for(saved, like(places[key])) for key, saved in metadata.state_dict_metadata.items()}
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # Each rank reads by itself.
        try:
            dcp.load(flat, storage_reader=reader, planner=planner, no_dist=True)
        except (
            dcp.CheckpointException
        ) as error:  # It is no Exception, so the other ranks would not hear of it.
            cause = next(iter(error.failures.values()))[0]
            raise CheckpointError(f"{path} can't be read: {type(cause).__name__}: {cause}") from error
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *outer, last = places[key][1:]  # accelerate puts all under "model" or "optimizer".
        holder = nested
        for part in outer:
            holder = holder.setdefault(part, {})
        holder[last] = value
    return nested


def _room_for(saved: object, like: object) -> Tensor | None:
    if not isinstance(saved, TensorStorageMetadata):
        return None
    dtype = saved.properties.dtype
    if isinstance(like, ShardedTensor) and like.ndim and like.shape == saved.size:
        return wrap(torch.empty(like._local.shape, dtype=dtype, device="cpu"), like._sharding)
    return torch.empty(saved.size, dtype=dtype, device="cpu")
