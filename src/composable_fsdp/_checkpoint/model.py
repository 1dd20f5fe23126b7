"""A model's state under its plain names, and the steps that every kind of load takes."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .._api.stages import is_list_of_stages
from .._api.state_dict_hooks import other_settings, other_table
from .._errors import CheckpointError, listing
from .._quantized import checkpoint_weights
from .._quantized.packing import Packing, is_from_bitsandbytes
from .._quantized.stashes import is_stashing, show_weight
from .._runtime.setup.materialize import note_loaded, without_values
from .._runtime.units.lookup import unit_of
from .._runtime.units.param import managed_of
from .._tensor.pickled import SavedPart
from .._tensor.sharded import ShardedTensor, sharded_packing, wrap
from .._tensor.writes import before_write
from .._torch.dtensor import is_dtensor
from .._torch.modules import STATE_DICT_METADATA, WRAPPER_NAMES
from .._torch.tensors import is_dense
from .group import CheckpointGroup
from .reader import Saved, window_of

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
    """What was found and not looked for."""
    step: int | None = None
    """From `CheckpointManager.resume`: the step that was saved."""


def plain_name(name: str) -> str:
    """Without what `torch.compile` and torch's checkpoint wrapper put in."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def _name_in_stage(name: str) -> str:
    return plain_name(name.partition(".")[2])


def _are_parts_of_one_model(model: nn.Module, keys: Collection[str]) -> bool:
    """A list of a rank's stages, whose layers have kept the names that they have in the whole model."""
    return is_list_of_stages(model) and len(set(map(_name_in_stage, keys))) == len(keys)


def refuse_keys(missing: Collection[str], unexpected: Collection[str], remedy: str = "") -> None:
    found = [
        f"{kind} keys: {listing(keys)}."
        for kind, keys in (("Missing", missing), ("Unexpected", unexpected))
        if keys
    ]
    if found:
        raise CheckpointError(f"{' '.join(found)} {remedy}Pass strict=False to load the rest.")


class ModelState:
    """A model's state dict under plain names, sorted into the model's own tensors and everything else."""

    def __init__(self, model: nn.Module, group: CheckpointGroup) -> None:
        self.model, self.rank, self.ranks, self._group = model, group.rank, group.ranks, group
        self._widest = max((len(unit.settings.data_ranks) for unit in group.units), default=0)
        self._positions = {rank: index for index, rank in enumerate(group.ranks)}
        with torch.no_grad():
            state = model.state_dict(keep_vars=True)
        name_of = _name_in_stage if _are_parts_of_one_model(model, state) else plain_name
        self._keys = {name_of(key): key for key in state}
        self.metadata = getattr(state, STATE_DICT_METADATA, None)
        self.values: dict[str, Any] = {key: state[raw] for key, raw in self._keys.items()}
        self.parameters = {name_of(name): param for name, param in model.named_parameters()}
        stored = {id(tensor) for tensor in (*self.parameters.values(), *model.buffers())}
        self.direct: dict[str, Tensor] = {}
        """The values that are the model's own tensors, and not extra state or the work of a hook."""
        self._to_unpack: dict[str, tuple[Packing, Saved | Tensor]] = {}
        """Quantized weights that are not sharded here, with the bytes that they are to get."""
        for key, value in self.values.items():
            if isinstance(value, Tensor) and (nn.parameter.is_lazy(value) or value.is_meta):
                remedy = "Shard its module, or call to_empty" if value.is_meta else "Run one forward"
                raise CheckpointError(f"{key} has no memory yet. {remedy} first.")
            if id(value) in stored and is_dtensor(value):
                raise CheckpointError(
                    f"{key} is a DTensor that is not sharded. Shard it, or use torch.distributed.checkpoint."
                )
            if id(value) in stored and (isinstance(value, ShardedTensor) or is_dense(value)):
                self.direct[key] = value

    def is_common(self, tensor: Tensor) -> bool:
        """Whether the runtime keeps `tensor` one and the same for all ranks. Anything else may differ."""
        return len(_sharing(tensor)) == len(self._group.stage)

    def first_holder(self, tensor: Tensor) -> int:
        """The first of the group's ranks for which the runtime keeps `tensor` the same as for this one."""
        ranks = _sharing(tensor)
        return self._group.ranks.index(ranks[0]) if ranks else self._group.rank

    def peers(self, tensor: Tensor) -> list[int]:
        """The group's ranks that train `tensor` together, post-local SGD's too. Empty if no unit has it."""
        return [self._positions[rank] for rank in _training(tensor)]

    def experts(self) -> list[str]:
        """The parameters that fewer ranks train than the rest of the model, so that each mesh has its own."""
        return [key for key, param in self.parameters.items() if 0 < len(_training(param)) < self._widest]

    def replicas(self) -> list[str]:
        """The parameters that may differ between ranks, and still are one weight of one model.

        Those are post-local SGD's, and the copies on tensor-parallel ranks, which may drift by rounding once
        they have been found equal.
        """
        return [
            key
            for key, param in self.parameters.items()
            if not self.is_common(param) and len(_training(param)) >= max(self._widest, 1)
            if not isinstance(param, ShardedTensor) or param._sharding.copies_accepted
        ]

    def uninitialized(self, keys: Iterable[str]) -> list[str]:
        """Those that came from the meta device, and still wait for values."""
        waiting = without_values(self._group.units)
        return [key for key in keys if key in self.values and id(self.values[key]) in waiting]

    def refuse_untied(self, offered: Mapping[str, Any]) -> None:
        """Two trained weights can't go into one tied parameter."""
        first_keys: dict[int, str] = {}
        for key, target in self.direct.items():
            if key not in offered or not isinstance(target, nn.Parameter):
                continue
            first = first_keys.setdefault(id(target), key)
            if first != key and not _same_values(offered[first], offered[key], target):
                raise CheckpointError(
                    f"{first} and {key} are tied in the model, and have different values in what is loaded. "
                    "Untie them, or pass strict=False to give both the values of the second."
                )

    def packed(self, offered: Mapping[str, Any], *, full: bool = False) -> dict[str, Any]:
        """`offered`, with the entries of each weight that is quantized and sharded here made into its bytes.

        Unless it is `full`, only this rank's local shard of each is kept.
        """
        offered = dict(offered)
        for key in filter(offered.__contains__, self.values):  # A weight takes its scales out as it goes.
            target, description = self.values[key], getattr(offered[key], "quantized", None)
            packing = sharded_packing(target)
            if isinstance(offered[key], Saved) and description:
                packing = packing or self._plain_packing(key)
                checkpoint_weights.require_fit(key, description, packing)
                if packing and not isinstance(target, ShardedTensor):
                    self._to_unpack[key] = packing, offered.pop(key)
            elif isinstance(target, ShardedTensor) and (wrapping := target._sharding.wrapping):
                offered[key] = wrapping.inside(offered[key])
            elif isinstance(offered[key], ShardedTensor | SavedPart):
                if problem := other_settings(key, offered[key], target) or other_table(
                    key, offered[key], target
                ):
                    raise CheckpointError(problem)
            elif packing:
                vector, sharding = checkpoint_weights.take_vector(key, packing, offered), target._sharding
                offered[key] = vector if full else wrap(sharding.shard_of(vector).clone(), sharding)
            elif is_from_bitsandbytes(target, "Params4bit") and (packing := self._plain_packing(key)):
                # Its layer would load the codes, and keep the scales and the type that it has.
                vector = checkpoint_weights.take_vector(key, packing, offered)
                if full:
                    offered[key] = vector
                else:
                    self._to_unpack[key] = packing, vector
        return offered

    def take_vectors(self, offered: dict[str, Any]) -> list[str]:
        """Take the bytes of plain 4-bit weights out of what another rank has `packed` in full."""
        keys = [key for key in offered if is_from_bitsandbytes(self.values.get(key), "Params4bit")]
        for key in keys:
            if packing := self._plain_packing(key):
                self._to_unpack[key] = packing, offered.pop(key)
        return [key for key in keys if key in self._to_unpack]

    def _plain_packing(self, key: str) -> Packing | None:
        if is_stashing(module := self.model.get_submodule(self._keys[key].rpartition(".")[0])):
            show_weight(module)
        return Packing.of(self.values[key]) if isinstance(self.values[key], Tensor) else None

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
        found = {*offered, *self._to_unpack}
        found.update(
            name for key in self._to_unpack for name in checkpoint_weights.keys_beside(key, self.values)
        )
        missing = [key for key, value in self.values.items() if key not in found and id(value) not in tied]
        return missing, [key for key in offered if key not in self.values]

    def open_for_writing(self, keys: Iterable[str]) -> None:
        """Collective. The local shards of these tensors are about to be overwritten entirely."""
        targets: defaultdict[object, list[ShardedTensor]] = defaultdict(list)
        for key in keys:
            if isinstance(tensor := self.direct.get(key), ShardedTensor):
                targets[tensor._sharding.runtime].append(tensor)
            elif tensor is not None:
                note_loaded(tensor)
        for tensors in targets.values():
            before_write(tensors, overwrites=True)

    def finish(self, written: Iterable[str], others: Mapping[str, Any]) -> None:
        """Let the modules take `others`, and run their hooks. What is written is copied onto itself."""
        others = dict(others)
        for key, (packing, staged) in self._to_unpack.items():
            vector = others.pop(key, staged)
            with torch.no_grad():
                packing.unpack_into(self.values[key], vector.full() if isinstance(vector, Saved) else vector)
        done = {id(self.direct[key]) for key in written}
        state = OrderedDict(
            (raw, others[key] if key in others else self.values[key])
            for key, raw in self._keys.items()
            if key in others or id(self.values[key]) in done
        )
        if self.metadata is not None:
            setattr(state, STATE_DICT_METADATA, self.metadata)
        self.model.load_state_dict(state, strict=False)

    def reads(self, offered: Mapping[str, Any]) -> list[tuple[Saved, Tensor | None]]:
        """For `Source.expect`: what `stage` will read."""
        found = ((offered.get(key), self.direct.get(key)) for key in self.values)
        return [(saved, like) for saved, like in found if isinstance(saved, Saved)]

    def stage(self, offered: Mapping[str, Any], *, room: int = 0) -> Callable[[], None]:
        """Check all that this rank needs of files. The result writes it, and all ranks must call that.

        Up to `room` bytes of what is checked are kept until then, and not read a second time.
        """
        offered = {key: offered[key] for key in self.values if key in offered}
        reads = {id(self.direct[key]): (key, saved) for key, saved in offered.items() if key in self.direct}
        kept: dict[str, Tensor] = {}
        for key, saved in reads.values():
            start, part = window_of(self.direct[key])
            if isinstance(saved, Saved):
                seen, room = saved.as_seen_by(self.direct[key]), room - part.numel() * saved.dtype.itemsize
                if room > 0:
                    kept[key] = seen.read(start, tuple(part.shape))
                else:
                    seen.check(start, start + part.numel())
        for _, saved in self._to_unpack.values():
            if isinstance(saved, Saved):
                saved.check(0, saved.stored.numel)
        direct = {key: saved for key, saved in reads.values() if isinstance(saved, Saved)}
        others = {
            key: value.full() if isinstance(value, Saved) else value
            for key, value in offered.items()
            if key not in self.direct or not isinstance(value, Saved)
        }

        def write() -> None:
            self.open_for_writing(direct)
            with torch.no_grad():
                for key, saved in direct.items():
                    start, part = window_of(self.direct[key])
                    if key in kept:
                        part.copy_(kept.pop(key))
                    else:
                        saved.as_seen_by(self.direct[key]).read_into(start, part)
            self.finish(direct, others)

        return write


def _training(tensor: Tensor) -> tuple[int, ...]:
    """The ranks that train `tensor` together. Nothing keeps a plain one equal on tensor-parallel ranks."""
    if (unit := unit_of(managed_of(tensor))) is None:
        return ()
    is_split = isinstance(tensor, ShardedTensor) and tensor._sharding.split
    return unit.runtime.comm.ranks if is_split else unit.settings.data_ranks


def _sharing(tensor: Tensor) -> tuple[int, ...]:
    """The ranks on which `tensor` is always the same. Post-local SGD's replicas are not."""
    unit = unit_of(managed_of(tensor))
    return () if unit is None or unit.settings.local_from is not None else _training(tensor)


def _same_values(first: Any, second: Any, target: Tensor) -> bool:
    """As far as this rank can tell without a message."""
    if first is second or (isinstance(first, Saved) and first == second):
        return True
    parts = []
    for value in (first, second):
        if isinstance(value, Saved):
            value = value.read_for(target) if isinstance(target, ShardedTensor) else value.full()
        parts.append(value.to_local() if hasattr(value, "to_local") else value)
    one, other = parts
    if not all(isinstance(part, Tensor) and is_dense(part) and not part.is_meta for part in parts):
        return True
    return one.shape != other.shape or torch.allclose(one, other.to(one), rtol=0, atol=0, equal_nan=True)


def _breadth(dtype: torch.dtype) -> int:
    """A cast to a lower breadth loses more than precision."""
    return 2 if dtype.is_complex else int(dtype.is_floating_point)
