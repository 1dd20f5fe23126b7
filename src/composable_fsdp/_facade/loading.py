"""Lets the ranks of an FSDP2 program load a model in different ways, and checks the result.

Note [Uneven loading]: such a program may have the model on the meta device on some ranks only, or load one
replica and broadcast its shards. The ranks then make different calls, which as a rule is an error. So until
the first forward or save, loads are left out of the writes that all ranks compare. That call checks instead
that every shard has values, that a replica's ranks have loaded the same parameters, and that replicas are
equal.
"""

import hashlib
from collections.abc import Iterable

import torch
import torch.distributed as dist

from .._errors import RankMismatchError, ShardingError
from .._runtime.units.peers import compare_copies
from .._runtime.units.unit import Loading, Unit
from .._tensor.parameter import ShardedParameter
from .._tensor.sharded import ShardedTensor


def begin(unit: Unit, *, is_uneven: bool) -> None:
    """For each new unit, children first. `is_uneven` says that only some ranks have its values."""
    below = [child.loading for child in unit.children if child.loading]
    has_replicas = unit.settings.facade and len(unit.settings.replica_group.ranks) > 1
    if is_uneven or has_replicas or below:
        unit.loading = Loading(is_uneven or any(loading.is_uneven for loading in below))
        unit.checks[finish] = None


def mark_uninitialized(tensor: ShardedTensor) -> None:
    """For the result of `to_empty`, so that a shard which nothing fills is found."""
    if tensor.is_floating_point():
        tensor._local.fill_(torch.nan)


def finish(unit: Unit) -> None:
    """Collective, if the unit's model is still loading."""
    root = unit.root()
    units = [below for below in root.tree() if below.loading]
    has_values = unit.runtime.comm.has_values
    for runtime in dict.fromkeys(below.runtime for below in units if has_values):
        own = [below for below in units if below.runtime is runtime]
        said = runtime.exchange(
            "checking what the ranks have loaded", [_first_uninitialized(own), _loads(own)]
        )
        first: dict[str, tuple[int, str]] = {}
        for rank, (uninitialized, loads) in zip(runtime.comm.ranks, said, strict=True):
            if uninitialized:
                raise ShardingError(
                    f"Rank {rank} has no values for {uninitialized}, which only some ranks had when it was "
                    "sharded. After to_empty, load it on all ranks, as set_model_state_dict does with "
                    "broadcast_from_rank0=True."
                )
            for replica, digest in loads.items():
                other, expected = first.setdefault(replica, (rank, digest))
                if digest != expected:
                    raise RankMismatchError(
                        f"Ranks {other} and {rank} have not loaded the same parameters of {root.name}, and "
                        "each holds only its own shards. Call load_state_dict on all ranks of a replica."
                    )
    if any(len(below.settings.replica_group.ranks) > 1 for below in units):
        compare_copies(root)
    for below in units:
        below.loading = None
        del below.checks[finish]


def _first_uninitialized(units: Iterable[Unit]) -> str | None:
    for unit in units:
        if unit.loading and unit.loading.is_uneven:
            for managed, param in unit.params.items():
                if (
                    isinstance(param, ShardedParameter)
                    and param._local.numel()
                    and param._local.isnan().all()
                ):
                    return managed.name
    return None


def _loads(units: Iterable[Unit]) -> dict[str, str]:
    """For each replica that this rank is part of, a digest of what it has loaded."""
    loaded: dict[str, list[object]] = {}
    for unit in units:
        assert unit.loading is not None
        ranks = unit.settings.replica_group.ranks
        replica = f"{ranks.index(dist.get_rank())} of {len(ranks)}"
        loaded.setdefault(replica, []).append(sorted(unit.loading.loaded.items()))
    return {replica: hashlib.sha256(repr(each).encode()).hexdigest()[:16] for replica, each in loaded.items()}
