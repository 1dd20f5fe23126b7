"""What one rank has to save, and which of it this rank writes."""

import contextlib
import functools
import hashlib
import json
import zlib
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._errors import CheckpointError, listing, name_ranks
from .._layout import Shape
from .._region import Region
from .._runtime.runtime import Runtime
from .._runtime.units.lookup import unit_of
from .._runtime.units.param import managed_of
from .._tensor.sharded import ShardedTensor
from .._tensor.views import ShardedView
from .._torch.dtensor import is_dtensor
from .._torch.tensors import is_dense
from . import libraries, manifest, optimizer, pipeline, progress, values
from .group import CheckpointGroup
from .manifest import Stored
from .model import ModelState
from .reader import region_of
from .staging import Staging
from .tensorfile import BLOCK, Item, chunks_of

COMMON, COMPARED, FIRST, OWN = "common", "compared", "first", "own"
"""Tensors are equal on all ranks by construction, may be so, are only the first rank's, or are each's."""


@dataclass
class _Piece:
    part: Tensor
    stored: Stored
    kind: str
    region: Region | None = None
    """For a tensor-parallel one: `stored` is then this rank's tile, and `shape` that of the full tensor."""
    shape: Shape = ()


class Snapshot:
    """Collects what this rank has to save. It refers to the live tensors, and copies none of them."""

    def __init__(self, model: ModelState, group: CheckpointGroup) -> None:
        self._model, self._group = model, group
        self._pieces: dict[str, _Piece] = {}
        self._references: dict[tuple[int, str], tuple[Tensor, dict[str, Any]]] = {}
        self._to_gather: list[str] = []
        """What a hook has made of sharded tensors. It is gathered once no rank has refused its state."""
        self._groups: dict[object, tuple[int, ...]] = {}
        self._names = {
            p._sharding.name: key for key, p in model.parameters.items() if isinstance(p, ShardedTensor)
        }
        """The key of each parameter, by the name that tensors like it go by."""
        positions = {rank: index for index, rank in enumerate(group.ranks)}
        for param in model.parameters.values():
            unit = unit_of(managed) if (managed := managed_of(param)) else None
            if isinstance(param, ShardedTensor) and unit and param._sharding.topology not in self._groups:
                ranks = unit.settings.shard_group.ranks
                self._groups[param._sharding.topology] = tuple(positions[rank] for rank in ranks)

    def take(
        self, optimizers: dict[str, Optimizer], extra: Any, rank_extra: Any, trainable_only: bool
    ) -> None:
        model, group = self._model, self._group
        self._common_state: list[tuple[Runtime, str, Tensor]] = []
        omitted = dict.fromkeys(model.frozen() if trainable_only else ())
        put_own = functools.partial(self._put, OWN)
        self._state: dict[str, Any] = {
            "model": [
                [key, _encode(value, f"model/{key}", self._put_for(value))]
                for key, value in model.values.items()
                if key not in omitted
            ],
            "omitted": list(omitted),
            "optimizers": {
                label: optimizer.describe(label, member, model, self._put_state_of, put_own)
                for label, member in optimizers.items()
            },
            "backward_passes": progress.backward_passes(model),
        }
        self._peers = {
            name: model.peers(value) or [group.rank]
            for key, encoded in self._state["model"]
            if isinstance(value := model.values[key], nn.Parameter) or _is_distributed(value)
            if not model.is_common(value) and (name := values.tensor_name(encoded))
        }
        """For each parameter that may differ between ranks, the ranks that train it with this one."""
        self._extra = None
        if not group.rank:
            self._extra = _encode(extra, "extra", self._put_extra)
        else:
            with contextlib.suppress(CheckpointError):  # Only its local shards of sharded tensors are wanted.
                _encode(extra, "extra", self._put_extra)
        self._record = {
            "rank_extra": _encode(rank_extra, "rank_extra", put_own),
            "random": values.encode(progress.random_state(model, group), "random", put_own),
        }

    def _put_extra(self, name: str, tensor: Tensor) -> Any:
        if not isinstance(tensor, ShardedTensor) or isinstance(tensor, ShardedView):
            return None if self._group.rank else self._put(FIRST, name, tensor)
        if len(self._group.stages) > 1:
            raise CheckpointError(
                f"{name} is sharded. The stages of a pipeline can't have that in one extra."
            )
        tensor._announce_history(name)
        reference = self._put(COMMON, name, tensor)
        if "like" not in reference and reference["tensor"].startswith("extra"):
            reference["like"] = self._names.get(tensor._sharding.name)
        return reference

    def _put_for(self, owner: Any) -> values.Put:
        common = isinstance(owner, Tensor) and self._model.is_common(owner)
        return functools.partial(self._put, COMMON if common else COMPARED)

    def _put_state_of(self, param: Tensor | None) -> values.Put:
        """See Note [State keeps its form]."""

        managed = None if param is None else managed_of(param)

        def put(name: str, tensor: Tensor) -> Any:
            by_hand = isinstance(param, ShardedTensor) and not isinstance(tensor, ShardedTensor)
            if managed and not by_hand and self._model.is_common(cast(Tensor, param)):
                self._common_state.append((managed.runtime, name, tensor))
            return self._put_for(None if by_hand else param)(name, tensor)

        return put

    def _put(self, kind: str, name: str, tensor: Tensor) -> dict[str, Any]:
        if known := self._references.get((id(tensor), kind)):
            return known[1]
        while name in self._pieces:
            name += "'"
        reference: dict[str, Any] = {"tensor": name}
        self._references[id(tensor), kind] = tensor, reference
        if _is_distributed(tensor) and kind in (FIRST, OWN):
            raise CheckpointError(
                f"{name} is sharded, and only full tensors can be saved there. Tensors like the model's "
                "parameters can go in extra. To save several sharded models, pass them in one nn.ModuleDict."
            )
        cut = isinstance(tensor, ShardedTensor) and not isinstance(tensor, ShardedView)
        region = region_of(tensor)
        cut = cut and (region is None or (kind == COMMON and tensor.numel() > 0))
        if isinstance(tensor, ShardedTensor) and cut and tensor._sharding.topology in self._groups:
            sharding, part, reference["sharded"] = tensor._sharding, tensor._values(), True
            if sharding.packing:
                reference["quantized"] = sharding.packing.description()
            ranks, at = self._groups[sharding.topology], sharding.cut
            stored = Stored(part.dtype, at.shape, ranks, at.step, at.origin)
            if sharding.shard_dim:  # Each rank's block is a tile of its own.
                stored = Stored(part.dtype, tuple(part.shape), (self._group.rank,), part.numel())
        else:
            part, region = tensor.detach(), None
            if _is_distributed(part):
                self._to_gather.append(name)
            elif not is_dense(part) or part.is_meta:
                what = f"{type(part).__name__} of {part.dtype}, {part.layout} on {part.device}"
                raise CheckpointError(f"{name} is a {what}, which has no plain values to save.")
            stored = Stored(part.dtype, tuple(part.shape), (self._group.rank,), part.numel())
        self._pieces[name] = _Piece(part, stored, kind, region, tuple(tensor.shape))
        return reference

    def compare_optimizer_state(self) -> None:
        """Have the next sync point raise if a rank has edited state that is saved as one for all."""
        for runtime, name, tensor in self._common_state:
            if isinstance(tensor, ShardedTensor):
                tensor._announce_history(name)
            elif is_dense(tensor):
                runtime.require_equal(name, tensor, zlib.crc32(name.encode()))
        self._common_state = []
        for runtime in self._group.runtimes:
            runtime.schedule.checks.read_traced()
            runtime.schedule.checks.hurry()

    def _of_kind(self, kind: str) -> dict[str, _Piece]:
        return {name: piece for name, piece in self._pieces.items() if piece.kind == kind}

    def divide(self) -> None:
        """Collective. Settle who writes what."""
        group, prints = self._group, dict[str, str]()
        common = {name: _describe(piece) for name, piece in self._of_kind(COMMON).items()}
        compared = self._of_kind(COMPARED)

        def summarize() -> list[Any]:
            for name in self._to_gather:
                self._pieces[name].part = self._pieces[name].part.full_tensor()  # type: ignore[attr-defined]
            if group.size > 1:
                prints.update({name: _fingerprint(piece) for name, piece in compared.items()})
            digests = (manifest.digest(part)[:32] for part in (list(common.items()), self._state, prints))
            return [
                *digests,
                self._record["rank_extra"] is not None,
                any(p.region for p in self._pieces.values()),
            ]

        commons, states, summaries, extras, tiled = zip(*group.ask(summarize), strict=True)
        pairs = [(stage[0], rank) for stage in group.stages for rank in stage]
        if odd := [pair for pair in pairs if commons[pair[0]] != commons[pair[1]]]:
            _refuse_difference(group, common, *odd[0])
        first = group.stage[0]
        self._has_rank_extra, self._own_state = any(extras), states[group.rank] != states[first]
        self._differing: list[str] = []
        self._apart: list[str] = []
        """Those of them that are parameters, and no replicas of one model."""
        self._replicas: list[str] = []
        differs_here = set()
        if any(summaries[lead] != summaries[rank] for lead, rank in pairs):
            self._replicas = self._model.replicas()
            names = {key: values.tensor_name(value) for key, value in self._state["model"]}
            apart = self._peers.keys() - map(names.get, self._replicas)
            everyone = group.ask(
                lambda: {name: [prints[name], p.stored.ranks, name in apart] for name, p in compared.items()}
            )
            for name in dict.fromkeys(name for rank in group.stage for name in everyone[rank]):
                copies = {rank: _copy_in(everyone[rank], name, everyone) for rank in group.stage}
                if any(copy != copies[first] for copy in copies.values()):
                    self._differing.append(name)
                    if any(everyone[rank][name][2] for rank in group.stage if name in everyone[rank]):
                        self._apart.append(name)
                if copies[group.rank] != copies[first]:
                    differs_here.add(name)
        self._spread_full_tensors()
        self._own = {
            name: piece.stored
            for name, piece in self._pieces.items()
            if piece.kind == OWN or name in differs_here
        }
        self._table = {name: piece.stored for name, piece in self._pieces.items() if piece.kind != OWN}
        if any(tiled):
            self._collect_tiles()
        if len(group.stages) > 1:
            self._merge_stages(prints)

    def _collect_tiles(self) -> None:
        """Collective. Each tensor-parallel shard of a tensor is written by the first ranks that have it."""
        group, pieces = self._group, {name: piece for name, piece in self._pieces.items() if piece.region}
        mine = {
            name: Stored(piece.stored.dtype, piece.shape, tiles=((piece.region, piece.stored),))
            for name, piece in pieces.items()
            if piece.region and piece.region.boxes and piece.stored.ranks[0] == group.rank
        }
        said = group.ask(lambda: manifest.tensors_to_json(mine))
        tiles: dict[str, dict[Region, Stored]] = {name: {} for name in pieces}
        for rank in group.stage:
            for name, stored in manifest.tensors_from_json(said[rank], group.size, full=False).items():
                tiles[name].setdefault(*stored.tiles[0])
        for name, piece in pieces.items():
            self._table[name] = Stored(piece.stored.dtype, piece.shape, tiles=tuple(tiles[name].items()))

    def _merge_stages(self, prints: dict[str, str]) -> None:
        """Collective. The state and the table become those of the whole pipeline."""
        group = self._group
        sharded = {name for name, piece in self._pieces.items() if len(piece.stored.ranks) > 1}
        report = {
            "state": self._state,
            "differing": self._differing,
            "apart": self._apart,
            "replicas": self._replicas,
            "prints": {name: None if name in sharded else prints.get(name) for name in self._table},
            **manifest.tensors_to_json(self._table),
        }
        said = group.ask(lambda: report if group.rank == group.stage[0] else None)
        reports = [said[stage[0]] for stage in group.stages]
        pipeline.refuse_clashes([each["prints"] for each in reports])
        self._state = pipeline.merged(
            [self._state if group.rank in stage else said[stage[0]]["state"] for stage in group.stages]
        )
        self._differing = [name for each in reports for name in each["differing"]]
        self._apart = [name for each in reports for name in each["apart"]]
        self._replicas = [key for each in reports for key in each["replicas"]]
        for each in reports:
            self._table = manifest.tensors_from_json(each, group.size) | self._table

    def _spread_full_tensors(self) -> None:
        """Every rank has the replicated tensors, so all help to write the large ones."""
        loads = dict.fromkeys(self._group.stage, 0)
        for piece in self._of_kind(COMMON).values():
            if len(piece.stored.ranks) == 1 and not piece.region:
                is_large = piece.stored.nbytes >= BLOCK
                rank = min(loads, key=loads.__getitem__) if is_large else self._group.stage[0]
                loads[rank] += piece.stored.nbytes * is_large
                piece.stored = replace(piece.stored, ranks=(rank,))

    def _writes(self, name: str, piece: _Piece) -> bool:
        if name in self._own:
            return True
        if piece.region:
            return (piece.region, piece.stored) in self._table[name].tiles
        is_spread = piece.kind == COMMON and len(piece.stored.ranks) == 1
        return (self._group.rank if is_spread else self._group.stage[0]) in piece.stored.ranks

    def items(self, staging: Staging | None) -> list[Item]:
        """What goes into this rank's file. With `staging`, training may go on once this returns."""
        written = [pair for pair in self._pieces.items() if pair[1].part.numel() and self._writes(*pair)]
        # What all ranks will read, such as counts of steps, lies together and so in few blocks.
        written.sort(key=lambda pair: len(pair[1].stored.ranks) > 1 or pair[1].region is not None)
        parts = {name: piece.part for name, piece in written}
        parts = staging.copy(parts) if staging else parts
        record = {
            **self._record,
            "trained_with": {name: self._peers[name] for name in self._differing if name in self._peers},
            "state": self._state if self._own_state else None,
            **manifest.tensors_to_json(self._own),
        }
        text = memoryview(json.dumps(record, separators=(",", ":"), allow_nan=False).encode())
        manifest.refuse_size("rank_extra, with the state that is this rank's own,", len(text))
        items = [
            Item(name, part.dtype, tuple(part.shape), functools.partial(chunks_of, part))
            for name, part in parts.items()
        ]
        return [*items, Item(manifest.RANK_RECORD, torch.uint8, (len(text),), lambda: [text])]

    def fields(self) -> dict[str, Any]:
        """The first rank's part of the manifest."""
        return {
            "has_rank_extra": self._has_rank_extra,
            "per_rank": self._differing,
            "trained_apart": self._apart,
            "replicas": self._replicas,
            "extra": self._extra,
            **libraries.manifest_fields(self._model.model, self._model.values),
            "state": self._state,
            **manifest.tensors_to_json(self._table),
        }


def _encode(value: Any, where: str, put: values.Put) -> Any:
    """For what a program gives, which may be far too large to encode."""
    if values.is_larger(value, where, manifest.MOST_BYTES):
        raise CheckpointError(
            f"{where} is too large as JSON, where the limit is {manifest.MOST_BYTES:,} bytes. Save large "
            "values as tensors."
        )
    return values.encode(value, where, put)


def _is_distributed(tensor: object) -> bool:
    return isinstance(tensor, ShardedTensor) or is_dtensor(tensor)


def _describe(piece: _Piece) -> str:
    stored = piece.stored
    if piece.region:
        return f"{stored.dtype} {piece.shape} in tiles"
    return f"{stored.dtype} {stored.shape} in {len(stored.ranks)} of {stored.step} from {stored.origin}"


def _fingerprint(piece: _Piece) -> str:
    """Large tensors go in by their blocks' CRCs, which are quicker to take."""
    total = hashlib.sha256(_describe(piece).encode())
    for chunk in chunks_of(piece.part):
        for block in (chunk[start : start + BLOCK] for start in range(0, len(chunk), BLOCK)):
            total.update(block if len(block) < BLOCK else zlib.crc32(block).to_bytes(4, "little"))
    return total.hexdigest()[:24]


def _copy_in(said: dict[str, Any], name: str, everyone: list[dict[str, Any]]) -> list[str] | None:
    """The fingerprints of all pieces of the tensor that one rank has a piece of."""
    return [everyone[rank].get(name, [None])[0] for rank in said[name][1]] if name in said else None


def _refuse_difference(group: CheckpointGroup, common: dict[str, str], first: int, odd: int) -> None:
    said = group.ask(lambda: common if group.rank in (first, odd) else None)
    names = [name for name in {**said[first], **said[odd]} if said[first].get(name) != said[odd].get(name)]
    raise CheckpointError(
        f"{group.api} was given different state on {name_ranks([group.ranks[first], group.ranks[odd]])}: "
        f"they differ in {listing(names) or 'its order'}. Pass the same model, optimizers and options on all."
    )
