"""What one rank has to save, and which of it this rank writes."""

import functools
import hashlib
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._errors import CheckpointError, name_ranks
from .._runtime.slot import slot_of
from .._tensor.sharded import ShardedTensor
from .._tensor.views import ShardedView
from . import manifest, optimizer, progress, values
from .manifest import Stored
from .model import ModelState, is_dense, listing
from .team import Team
from .tensorfile import BLOCK, Item, chunks_of

COMMON, COMPARED, FIRST, OWN = "common", "compared", "first", "own"
"""Tensors are equal on all ranks by construction, may be so, are only the first rank's, or are each's."""


@dataclass
class _Piece:
    part: Tensor
    stored: Stored
    kind: str


class Snapshot:
    """Refers to the live tensors, and copies none of them."""

    def __init__(self, model: ModelState, team: Team) -> None:
        self._model, self._team = model, team
        self._pieces: dict[str, _Piece] = {}
        self._references: dict[tuple[int, str], tuple[Tensor, dict[str, Any]]] = {}
        self._to_gather: list[str] = []
        """What a hook has made of sharded tensors. It is gathered once no rank has refused its state."""
        self._groups: dict[object, tuple[int, ...]] = {}
        positions = {rank: index for index, rank in enumerate(team.ranks)}
        for param in model.parameters.values():
            unit = slot.unit() if (slot := slot_of(param)) else None
            if isinstance(param, ShardedTensor) and unit and param._place.topology not in self._groups:
                ranks = unit.settings.shard_group.ranks
                self._groups[param._place.topology] = tuple(positions[rank] for rank in ranks)

    def take(
        self, optimizers: dict[str, Optimizer], extra: Any, rank_extra: Any, trainable_only: bool
    ) -> None:
        model, team = self._model, self._team
        omitted = dict.fromkeys(model.frozen() if trainable_only else ())
        self._state = {
            "model": [
                [key, values.encode(value, f"model/{key}", self._put_for(value))]
                for key, value in model.values.items()
                if key not in omitted
            ],
            "omitted": list(omitted),
            "optimizers": {
                label: optimizer.describe(label, member, model, self._put_state_of)
                for label, member in optimizers.items()
            },
            "backward_passes": progress.backward_passes(model),
        }
        self._extra = (
            None if team.rank else values.encode(extra, "extra", functools.partial(self._put, FIRST))
        )
        put = functools.partial(self._put, OWN)
        self._record = {
            "rank_extra": values.encode(rank_extra, "rank_extra", put),
            "random": values.encode(progress.random_state(model, team), "random", put),
        }

    def _put_for(self, owner: Any) -> values.Put:
        common = isinstance(owner, Tensor) and self._model.is_common(owner)
        return functools.partial(self._put, COMMON if common else COMPARED)

    def _put_state_of(self, param: Tensor | None) -> values.Put:
        """See Note [State keeps its form]."""

        def put(name: str, tensor: Tensor) -> Any:
            by_hand = isinstance(param, ShardedTensor) and not isinstance(tensor, ShardedTensor)
            return self._put_for(None if by_hand else param)(name, tensor)

        return put

    def _put(self, kind: str, name: str, tensor: Tensor) -> dict[str, Any]:
        if known := self._references.get((id(tensor), kind)):
            return known[1]
        while name in self._pieces:
            name += "'"
        reference: dict[str, Any] = {"tensor": name}
        self._references[id(tensor), kind] = tensor, reference
        if hasattr(tensor, "full_tensor") and kind in (FIRST, OWN):
            raise CheckpointError(
                f"{name} is sharded, and only whole tensors can be saved there. To save several sharded "
                "models, pass them in one nn.ModuleDict."
            )
        cut = isinstance(tensor, ShardedTensor) and not isinstance(tensor, ShardedView)
        if isinstance(tensor, ShardedTensor) and cut and tensor._place.topology in self._groups:
            place, part, reference["sharded"] = tensor._place, tensor.to_local(), True
            stored = Stored(
                part.dtype, place.cut.shape, self._groups[place.topology], place.cut.step, place.cut.origin
            )
        else:
            part = tensor.detach()
            if hasattr(part, "full_tensor"):
                self._to_gather.append(name)
            elif not is_dense(part) or part.is_meta:
                what = f"{type(part).__name__} of {part.dtype}, {part.layout} on {part.device}"
                raise CheckpointError(f"{name} is a {what}, which has no plain values to save.")
            stored = Stored(part.dtype, tuple(part.shape), (self._team.rank,), part.numel())
        self._pieces[name] = _Piece(part, stored, kind)
        return reference

    def _of_kind(self, kind: str) -> dict[str, _Piece]:
        return {name: piece for name, piece in self._pieces.items() if piece.kind == kind}

    def divide(self) -> None:
        """Collective. Settle who writes what."""
        team, prints = self._team, dict[str, str]()
        common = {name: _describe(piece.stored) for name, piece in self._of_kind(COMMON).items()}
        compared = self._of_kind(COMPARED)

        def summarize() -> list[Any]:
            for name in self._to_gather:
                self._pieces[name].part = self._pieces[name].part.full_tensor()  # type: ignore[attr-defined]
            if team.size > 1:
                prints.update({name: _fingerprint(piece) for name, piece in compared.items()})
            digests = (manifest.digest(part)[:32] for part in (list(common.items()), self._state, prints))
            return [*digests, self._record["rank_extra"] is not None]

        commons, states, summaries, extras = zip(*team.ask(summarize), strict=True)
        if len(set(commons)) > 1:
            _refuse_difference(team, common, [commons.index(found) for found in dict.fromkeys(commons)][1])
        self._has_rank_extra, self._own_state = any(extras), states[team.rank] != states[0]
        self._differing: list[str] = []
        differs_here = set()
        if len(set(summaries)) > 1:
            everyone = team.ask(
                lambda: {name: [prints[name], p.stored.ranks] for name, p in compared.items()}
            )
            for name in dict.fromkeys(name for said in everyone for name in said):
                copies = [_copy_in(said, name, everyone) for said in everyone]
                self._differing += [name] * any(copy != copies[0] for copy in copies)
                if copies[team.rank] != copies[0]:
                    differs_here.add(name)
        self._spread_whole_tensors()
        self._own = {
            name: piece.stored
            for name, piece in self._pieces.items()
            if piece.kind == OWN or name in differs_here
        }

    def _spread_whole_tensors(self) -> None:
        """Every rank has the replicated tensors, so all help to write the large ones."""
        loads = [0] * self._team.size
        self._spread = set()
        for name, piece in self._of_kind(COMMON).items():
            if len(piece.stored.ranks) == 1 and piece.stored.nbytes >= BLOCK:
                rank = loads.index(min(loads))
                loads[rank] += piece.stored.nbytes
                piece.stored = replace(piece.stored, ranks=(rank,))
                self._spread.add(name)

    def items(self, *, copy: bool) -> list[Item]:
        """What goes into this rank's file. With `copy`, training may go on once this returns."""
        rank, parts = self._team.rank, {}
        for name, piece in self._pieces.items():
            ranks = piece.stored.ranks
            if piece.part.numel() and (name in self._own or (rank if name in self._spread else 0) in ranks):
                parts[name] = _host_copy(piece.part) if copy else piece.part
        record = {
            **self._record,
            "state": self._state if self._own_state else None,
            **manifest.tensors_to_json(self._own),
        }
        text = memoryview(json.dumps(record, separators=(",", ":"), allow_nan=False).encode())
        items = [
            Item(name, part.dtype, tuple(part.shape), functools.partial(chunks_of, part))
            for name, part in parts.items()
        ]
        return [*items, Item(manifest.RANK_RECORD, torch.uint8, (len(text),), lambda: [text])]

    def fields(self) -> dict[str, Any]:
        """The first rank's part of the manifest."""
        tensors = {name: piece.stored for name, piece in self._pieces.items() if piece.kind != OWN}
        return {
            "has_rank_extra": self._has_rank_extra,
            "per_rank": self._differing,
            "extra": self._extra,
            "config": _config_of(self._model),
            "state": self._state,
            **manifest.tensors_to_json(tensors),
        }


def _host_copy(tensor: Tensor) -> Tensor:
    if tensor.device.type == "xla":
        return tensor.cpu()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _describe(stored: Stored) -> str:
    return f"{stored.dtype} {stored.shape} in {len(stored.ranks)} of {stored.step} from {stored.origin}"


def _fingerprint(piece: _Piece) -> str:
    """Large tensors go in by their blocks' CRCs, which are quicker to take."""
    total = hashlib.sha256(_describe(piece.stored).encode())
    for chunk in chunks_of(piece.part):
        for block in (chunk[start : start + BLOCK] for start in range(0, len(chunk), BLOCK)):
            total.update(block if len(block) < BLOCK else zlib.crc32(block).to_bytes(4, "little"))
    return total.hexdigest()[:24]


def _copy_in(said: dict[str, Any], name: str, everyone: list[dict[str, Any]]) -> list[str] | None:
    """The fingerprints of all pieces of the tensor that one rank has a piece of."""
    return [everyone[rank].get(name, [None])[0] for rank in said[name][1]] if name in said else None


def _refuse_difference(team: Team, common: dict[str, str], odd: int) -> None:
    said = team.ask(lambda: common if team.rank in (0, odd) else None)
    names = [name for name in {**said[0], **said[odd]} if said[0].get(name) != said[odd].get(name)]
    raise CheckpointError(
        f"{team.api} was given different state on {name_ranks([team.ranks[0], team.ranks[odd]])}: they "
        f"differ in {listing(names) or 'its order'}. Pass the same model, optimizers and options on all."
    )


def _config_of(model: ModelState) -> Any:
    """A Hugging Face model's configuration, with which `consolidate` makes a folder that loads by itself."""
    to_json: Callable[[], str] | None = getattr(getattr(model.model, "config", None), "to_json_string", None)
    try:
        return to_json() if to_json else None
    except (TypeError, ValueError):  # the weights are worth saving without it
        return None
