"""Finds the trained state of which each rank had its own, and which a load can't give back as it was.

That is parameters which differ between ranks, as plain experts do, and optimizer state which differs. It fits
only the ranks that saved it. Buffers are not trained, and the replicas of post-local SGD or of tensor
parallelism are one model, so the first rank's may stand for all.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._tensor.sharded import ShardedTensor
from . import values
from .model import ModelState
from .reader import Checkpoint, Saved, View


class Merged(NamedTuple):
    """Names of what would get another rank's values."""

    trained: list[str]
    replicas: list[str]


def _key(name: str) -> str:
    return name.removeprefix("model/")


def parameters_apart(checkpoint: Checkpoint, known: Collection[str] = ()) -> list[str]:
    """The keys of the parameters that were trained apart.

    An older manifest does not say which tensors are parameters. Those count that are `known` to be, that
    were sharded or in an optimizer, or that the first rank lacks.
    """
    if (named := checkpoint.manifest.get("trained_apart")) is not None:
        return list(map(_key, named))
    state = checkpoint.first.state
    groups = (group for saved in state["optimizers"].values() for group in saved["groups"])
    parameters = {*known, *(key for group in groups for key in group["params"])}
    parameters.update(key for key, value in state["model"] if isinstance(value, dict) and "sharded" in value)
    return [
        _key(name)
        for name in checkpoint.manifest["per_rank"]
        if name.startswith("model/")
        and (_key(name) in parameters or name not in checkpoint.first.tensors)
        and _key(name) not in state["backward_passes"]
    ]


def _replicas_in(checkpoint: Checkpoint) -> set[str]:
    return set(checkpoint.manifest.get("replicas", checkpoint.first.state["backward_passes"]))


def merged_by_load(checkpoint: Checkpoint, model: ModelState, labels: Collection[str]) -> Merged:
    """As this rank sees it. `labels` are those of the optimizers that are loaded."""
    if not checkpoint.manifest["per_rank"]:
        return Merged([], [])
    if checkpoint.world_size != len(model.ranks):
        return _at_another_size(checkpoint, model, labels)
    return _SameSize(checkpoint, model).merged(labels)


def _at_another_size(checkpoint: Checkpoint, model: ModelState, labels: Collection[str]) -> Merged:
    state, differing = checkpoint.first.state, checkpoint.manifest["per_rank"]
    merged = Merged(parameters_apart(checkpoint, model.parameters), [])
    replicas = _replicas_in(checkpoint)
    merged.replicas.extend(key for key in map(_key, differing) if key in replicas and key in model.parameters)
    for label in filter(state["optimizers"].__contains__, labels):
        prefix, entries = f"optimizers/{label}/", state["optimizers"][label]["state"]
        for name in (name for name in differing if name.startswith(prefix)):
            key = name.removeprefix(prefix).partition("/")[0]
            if "owner" not in entries.get(key, {}):  # That is read from its owner's file.
                is_replica = key in replicas and not _is_for_a_part(checkpoint.first, key, name)
                (merged.replicas if is_replica else merged.trained).append(name)
    return merged


def _is_for_a_part(view: View, key: str, name: str) -> bool:
    """Whether `name` is plain state of a sharded parameter, as what is made from `to_local()` is."""
    param, state = view.tensors.get(f"model/{key}"), view.tensors.get(name)
    return bool(param and state and len(state.ranks) < len(param.ranks))


class _SameSize:
    """Each rank has its own values back, unless the ranks now share or cut a parameter in another way."""

    def __init__(self, checkpoint: Checkpoint, model: ModelState) -> None:
        self._checkpoint, self._model = checkpoint, model
        self._own, record = checkpoint.view_of(model.rank)
        self._peers: dict[str, list[int]] | None = record.get("trained_with")
        self._differing = set(checkpoint.manifest["per_rank"])
        self._apart = set(parameters_apart(checkpoint, model.parameters))
        self._names = {key: values.tensor_name(value) for key, value in self._own.state["model"]}

    def merged(self, labels: Collection[str]) -> Merged:
        merged, replicas = Merged([], []), _replicas_in(self._checkpoint)
        for key, param in self._model.parameters.items():
            name, first = self._names.get(key) or f"model/{key}", self._model.first_holder(param)
            peers = self._peers_then(name)
            was_averaged = key in self._own.state["backward_passes"] and first in peers
            found = merged.replicas if key in replicas or was_averaged else merged.trained
            if self._unlike(first, [name]):
                found.append(key)
            elif _key(name) in self._apart and self._is_spread(peers, param):
                merged.trained.append(key)
            for label in labels:
                for odd in self._state_of(label, key, param, first):
                    (merged.trained if _is_for_a_part(self._own, key, odd) else found).append(odd)
        return merged

    def _peers_then(self, name: str) -> Collection[int]:
        """The ranks that trained it with this one. An older checkpoint knows only those that shared it."""
        if self._peers is not None:
            return self._peers.get(name, ())
        stored = self._own.tensors.get(name)
        return stored.ranks if stored and self._model.rank in stored.ranks else [self._model.rank]

    def _is_spread(self, peers: Collection[int], param: Tensor) -> bool:
        """Whether what was one expert would become several, or go to a rank that had none of that name."""
        now = self._model.peers(param)
        return not peers or (bool(now) and not set(peers) <= set(now))

    def _state_of(self, label: str, key: str, param: Tensor, first: int) -> Iterator[str]:
        entry: dict[str, Any] = self._own.state["optimizers"].get(label, {}).get("state", {}).get(key, {})
        names = [name for name in values.tensor_names(entry.get("values")) if name in self._differing]
        if not names or "owner" in entry:
            return
        sharded_from = entry.get("sharded_from")
        if sharded_from is not None and not self._is_cut_as_saved(key, param):
            # State that was made from `to_local()` is for the local shard that the rank had then.
            yield from names if f"model/{key}" not in self._differing else self._unlike(sharded_from, names)
        if sharded_from != first:
            yield from self._unlike(first, names)

    def _is_cut_as_saved(self, key: str, param: Tensor) -> bool:
        if not isinstance(param, ShardedTensor):
            return False
        if (name := self._names.get(key)) is None:
            return True
        stored, cut = self._own.tensor(name).as_seen_by(param).stored, param._sharding.cut
        if param._sharding.shard_dim:
            return not stored.tiles and stored.shape == tuple(param._local.shape)
        return (stored.step, stored.origin) == (cut.step, cut.origin)

    def _unlike(self, rank: int, names: Iterable[str]) -> list[str]:
        """Those for which `rank` saved other values than this one."""
        names = [name for name in names if name in self._differing and name in self._own.tensors]
        if not names or rank == self._model.rank:
            return []
        other: View = self._checkpoint.view_of(rank)[0]
        return [
            name
            for name in names
            if name not in other.tensors or _differ(self._own.tensor(name), other.tensor(name))
        ]


def _differ(first: Saved, second: Saved) -> bool:
    return first != second and not torch.equal(first.full(), second.full())
