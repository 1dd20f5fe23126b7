"""A model's state under its plain names, and the steps that every kind of load takes."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .._api.state_dict_hooks import is_dtensor
from .._errors import CheckpointError
from .._runtime.fill import note_loaded
from .._runtime.runtime import Runtime
from .._runtime.slot import slot_of
from .._tensor.sharded import ShardedTensor
from .._tensor.writes import before_write
from .._torch.modules import STATE_DICT_METADATA, WRAPPER_NAMES
from .reader import Saved
from .team import Team

EXTRA_STATE = "_extra_state"
"""The key of what `get_extra_state` returns, which may have any shape."""


@dataclass(frozen=True, kw_only=True)
class LoadResult:
    """What a load found besides weights."""

    extra: Any = None
    """What the first rank saved as `extra`."""
    rank_extra: Any = None
    """What this rank saved as `rank_extra`, or None at another world size."""
    missing_keys: list[str] = field(default_factory=list)
    """What was looked for and not found."""
    unexpected_keys: list[str] = field(default_factory=list)
    """What was found and has no place."""


def plain_name(name: str) -> str:
    """Without what `torch.compile` and torch's checkpoint wrapper put in."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def listing(names: Collection[str]) -> str:
    return ", ".join(list(names)[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def refuse_keys(missing: Collection[str], unexpected: Collection[str], remedy: str = "") -> None:
    found = [
        f"{kind} keys: {listing(keys)}."
        for kind, keys in (("Missing", missing), ("Unexpected", unexpected))
        if keys
    ]
    if found:
        raise CheckpointError(f"{' '.join(found)} {remedy}Pass strict=False to load the rest.")


def is_dense(tensor: Tensor) -> bool:
    """Whether its values are just its elements in memory."""
    wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (wrapper or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested)


def window_of(tensor: Tensor) -> tuple[int, Tensor]:
    """What this rank stores of a tensor, and the element at which that starts. It fills nothing."""
    if isinstance(tensor, ShardedTensor):
        return tensor._place.cut.bounds(tensor._place.topology.shards.rank)[0], tensor._part
    return 0, tensor.detach()


class ModelState:
    def __init__(self, model: nn.Module, team: Team) -> None:
        self.model, self._team = model, team
        with torch.no_grad():
            state = model.state_dict(keep_vars=True)
        self._keys = {plain_name(key): key for key in state}
        self.metadata = getattr(state, STATE_DICT_METADATA, None)
        self.values: dict[str, Any] = {key: state[raw] for key, raw in self._keys.items()}
        self.parameters = {plain_name(name): param for name, param in model.named_parameters()}
        stored = {id(tensor) for tensor in (*self.parameters.values(), *model.buffers())}
        self.direct: dict[str, Tensor] = {}
        """The values that are the model's own tensors, and not extra state or the work of a hook."""
        for key, value in self.values.items():
            if isinstance(value, Tensor) and (nn.parameter.is_lazy(value) or value.is_meta):
                remedy = "Shard its module, or call to_empty" if value.is_meta else "Run one forward"
                raise CheckpointError(f"{key} has no memory yet. {remedy} first.")
            if id(value) in stored and is_dtensor(value):
                raise CheckpointError(f"{key} is a DTensor. Use torch.distributed.checkpoint for this model.")
            if id(value) in stored and (isinstance(value, ShardedTensor) or is_dense(value)):
                self.direct[key] = value

    def is_common(self, tensor: Tensor) -> bool:
        """Whether the runtime keeps `tensor` one and the same for all ranks. Anything else may differ."""
        runtime = _sharing(tensor)
        return runtime is not None and runtime is self._team.runtime

    def first_holder(self, tensor: Tensor) -> int:
        """The first of the team's ranks for which the runtime keeps `tensor` the same as for this one."""
        runtime = _sharing(tensor)
        return self._team.ranks.index(runtime.network.ranks[0]) if runtime else self._team.rank

    def frozen(self) -> list[str]:
        return [k for k, v in self.values.items() if isinstance(v, nn.Parameter) and not v.requires_grad]

    def match(self, offered: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """The missing and the unexpected keys. Raises if an offered tensor does not fit."""
        wrong = []
        for key, target in self.values.items():
            if key not in offered:
                continue
            value = offered[key]
            made_by_hook = isinstance(target, Tensor) and key.rpartition(".")[2] != EXTRA_STATE
            if key not in self.direct and not (made_by_hook and isinstance(value, Tensor | Saved)):
                continue
            if not isinstance(value, Tensor | Saved):
                wrong.append(f"{key} is a {type(value).__name__}, but a tensor in the model")
            elif tuple(value.shape) != tuple(target.shape):
                wrong.append(f"{key} has shape {tuple(value.shape)}, but {tuple(target.shape)} in the model")
            elif _breadth(value.dtype) > _breadth(target.dtype):
                wrong.append(f"{key} is {value.dtype}, but {target.dtype} in the model")
        if wrong:
            raise CheckpointError(f"The state does not fit: {listing(wrong)}.")
        tied = {id(tensor) for key, tensor in self.direct.items() if key in offered}
        missing = [key for key, value in self.values.items() if key not in offered and id(value) not in tied]
        return missing, [key for key in offered if key not in self.values]

    def open_for_writing(self, keys: Iterable[str]) -> None:
        """Collective. The parts of these tensors are about to be overwritten whole."""
        targets: defaultdict[object, list[ShardedTensor]] = defaultdict(list)
        for key in keys:
            if isinstance(tensor := self.direct.get(key), ShardedTensor):
                targets[tensor._place.ranks].append(tensor)
            elif tensor is not None:
                note_loaded(tensor)
        for tensors in targets.values():
            before_write(tensors, whole=True)

    def finish(self, written: Iterable[str], others: Mapping[str, Any]) -> None:
        """Let the modules take `others`, and run their hooks. What is written is copied onto itself."""
        done = {id(self.direct[key]) for key in written}
        state = OrderedDict(
            (raw, others[key] if key in others else self.values[key])
            for key, raw in self._keys.items()
            if key in others or id(self.values[key]) in done
        )
        if self.metadata is not None:
            setattr(state, STATE_DICT_METADATA, self.metadata)
        self.model.load_state_dict(state, strict=False)

    def stage(self, offered: Mapping[str, Any]) -> Callable[[], None]:
        """Check all that this rank needs of files. The result writes it, and all ranks must call that."""
        offered = {key: offered[key] for key in self.values if key in offered}
        reads = {id(self.direct[key]): (key, saved) for key, saved in offered.items() if key in self.direct}
        for key, saved in reads.values():
            start, part = window_of(self.direct[key])
            if isinstance(saved, Saved):
                saved.check(start, start + part.numel())
        direct = {key: saved for key, saved in reads.values() if isinstance(saved, Saved)}
        others = {
            key: value.whole() if isinstance(value, Saved) else value
            for key, value in offered.items()
            if key not in self.direct or not isinstance(value, Saved)
        }

        def write() -> None:
            self.open_for_writing(direct)
            with torch.no_grad():
                for key, saved in direct.items():
                    saved.read_into(*window_of(self.direct[key]))
            self.finish(direct, others)

        return write


def _sharing(tensor: Tensor) -> Runtime | None:
    """The runtime whose ranks train `tensor` together."""
    slot = slot_of(tensor)
    unit = slot.unit() if slot else None
    return unit.runtime if unit is not None and unit.settings.local_from is None else None


def _breadth(dtype: torch.dtype) -> int:
    """A cast to a lower breadth loses more than precision."""
    return 2 if dtype.is_complex else int(dtype.is_floating_point)
