"""Checks that the copies of a tensor on tensor-parallel ranks, and on replicas beside them, start out equal.

Nothing makes them equal later: each gets the same gradients, and so keeps its difference. They are compared
before their first forward, when loads and initialisers have had their turn.
"""

import hashlib
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..._errors import RankMismatchError
from ..._tensor.parameter import ShardedParameter
from ..._tensor.split import MeshSplit
from ..._torch.dtensor import is_dtensor, local_of
from ..._torch.modules import persistent_buffers_of
from ..._torch.tensors import is_dense, sum_of_bits
from .lookup import unit_around
from .unit import Subtree, Unit

Copy = tuple[str, str, Tensor]
"""A position in the meshes, a name, and this rank's values. Ranks with the first two equal hold copies."""

_subtree_when_compared: weakref.WeakKeyDictionary[Unit, Subtree] = weakref.WeakKeyDictionary()


def accept_copies(params: Iterable[Tensor]) -> None:
    """Don't compare these. Trained copies, as in a checkpoint, may differ by a device's rounding."""
    for param in params:
        if isinstance(param, ShardedParameter):
            param._sharding.copies_accepted = True


def compare_copies(root: Unit) -> None:
    """Collective if the model has parameters that have not been compared yet."""
    if _subtree_when_compared.get(root) is root.subtree:
        return
    units = root.tree()
    runtime = max((unit.runtime for unit in units), key=lambda runtime: runtime.comm.size)
    params = [param for param in root.parameters() if isinstance(param, ShardedParameter)]
    accepted = [param._sharding.copies_accepted for param in params]
    if not all(accepted) and runtime.comm.has_values:
        sums: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for position, name, values in _copies(root, is_new=not any(accepted)):
            sums[position][name] = int(sum_of_bits(values))
        doing = "comparing the ranks' copies before the first forward"
        digests = {
            position: hashlib.sha256(repr(each).encode()).hexdigest()[:16] for position, each in sums.items()
        }
        if _first_difference(runtime.exchange(doing, digests)):
            flat = {f"{position}|{name}": each[name] for position, each in sums.items() for name in each}
            if found := _first_difference(runtime.exchange(doing, flat)):
                key, first, second = found
                raise _refusal(key.partition("|")[2], *(runtime.comm.ranks[at] for at in (first, second)))
    accept_copies(params)
    _subtree_when_compared[root] = root.subtree


def _refusal(name: str, first: int, second: int) -> RankMismatchError:
    return RankMismatchError(
        f"Ranks {first} and {second} hold copies of {name}, with different values, so they would train "
        "different models. Seed all ranks alike before you build the model, or shard it in one call with "
        "sync_module_states=True. If it is meant to differ, make it a DTensor, or a buffer that is not "
        "persistent."
    )


def _first_difference(said: list[dict[str, Any]]) -> tuple[str, int, int] | None:
    """A key for which two ranks have given different values, and their positions."""
    first: dict[str, int] = {}
    for position, values in enumerate(said):
        for key, value in values.items():
            if said[first.setdefault(key, position)][key] != value:
                return key, first[key], position
    return None


def _copies(root: Unit, *, is_new: bool) -> Iterator[Copy]:
    """Buffers and plain parameters carry no mark, so they are compared only in a model that `is_new`."""
    units, model = root.tree(), root.module()
    has_peers = any(unit.settings.has_dtensors for unit in units)
    widest = max(len(unit.settings.data_ranks) for unit in units)

    def place_of(unit: Unit, split: MeshSplit | None) -> str:
        if split:
            cuts = zip(split.placements, split.mesh.get_coordinate(), strict=True)
            return f"{split.mesh.mesh_dim_names} {[None if cut.is_replicate() else at for cut, at in cuts]}"
        # A unit on fewer ranks than the rest of the model has experts, which differ from mesh to mesh.
        ranks = unit.settings.data_ranks
        return "every mesh" if has_peers and len(ranks) == widest else f"the mesh of {ranks[0]}"

    for unit in units:
        if unit.settings.local_from is not None:
            continue
        for managed, param in unit.params.items():
            if not isinstance(param, ShardedParameter):
                if is_new:
                    yield place_of(unit, None), managed.name, param
            elif not param._sharding.copies_accepted:
                shard = param._sharding.topology.shards.rank
                yield f"{place_of(unit, param._sharding.split)}, shard {shard}", managed.name, param._local
    if not is_new or model is None:
        return
    for path, module in model.named_modules():
        if (owner := unit_around(module)) is None:
            continue
        batch = owner.settings.data_ranks.index(
            dist.get_rank()
        )  # Data-parallel ranks keep their own buffers.
        for key, buffer in persistent_buffers_of(module).items():
            split = MeshSplit.of(buffer) if is_dtensor(buffer) else None
            values = local_of(buffer) if split else buffer
            if is_dense(values) and not values.is_meta:
                yield f"{place_of(owner, split)}, batch {batch}", f"{path}.{key}".lstrip("."), values
