"""`distribute_optimizer`, and the optimizer that it returns."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._api import arguments
from .._errors import ShardingError
from .._offload.paging import offloads_state, pager_of
from .._runtime.optim.optimizers import params_of
from .._runtime.runtime import Runtime
from .._runtime.units.lookup import unit_of
from .._runtime.units.param import managed_of
from .._tensor.sharded import ShardedTensor, wrap
from .._torch.modules import never_compiled
from .._torch.tensors import foreach_copy
from .._transport.topology import Topology
from .owners import Owned, Round, assign, cost_of, rounds_of
from .stepper import Stepper
from .trial import fault_of, require_separable

OWNER, WHOLE = "owner", "whole"
"""The keys of a parameter's state. All know the owner's global rank, and only the owner has the rest."""


def distribute_optimizer(
    optimizer_class: Callable[..., Optimizer], params: Iterable[Any], **defaults: Any
) -> Optimizer:
    """An optimizer that steps each full parameter on one rank, as for Muon, Shampoo and SOAP.

    The result is the plain optimizer's. That needs one which treats each parameter on its own, so it is
    first tried on a few small tensors, and `optimizer_class` is called several times.

    Args:
        optimizer_class: It is given plain tensors that stand for the parameters.
        params: Parameters or groups of them, the same ones on all ranks.
        defaults: The optimizer's own keywords.

    Raises:
        ShardingError: If the optimizer sums over all parameters, or reads the weights as it is made.
    """
    if not callable(optimizer_class):
        raise arguments.wrong("optimizer_class", optimizer_class, "a class such as torch.optim.Muon")
    return DistributedOptimizer(optimizer_class, params, defaults)


def _local(tensor: Tensor) -> Tensor:
    return tensor._values() if isinstance(tensor, ShardedTensor) else tensor.detach()


def _position(param: Tensor) -> tuple[int, int]:
    """A sort key that is the same on all ranks, even if they were given a `set` of parameters."""
    managed = managed_of(param)
    return (managed.bucket.number, managed.index) if managed and managed.bucket else (-1, 0)


class DistributedOptimizer(Optimizer):
    """Chooses each parameter's owner, and has the owners step with the plain optimizer, `inner`.

    This optimizer's groups and state are the ones that count, so schedulers and loads need not know of
    `inner`. A parameter gets its owner when it first needs one. One that no runtime manages is stepped by
    each rank itself.
    """

    def __init__(
        self, kind: Callable[..., Optimizer], params: Iterable[Any], defaults: dict[str, Any]
    ) -> None:
        self._owners: dict[Tensor, int] = {}
        self._loads: dict[Topology, list[int]] = {}
        self._ranks: dict[Topology, list[int]] = {}
        self._given: list[dict[str, Any]] = []
        """The groups, without the options that `inner` has added."""
        super().__init__(params, {})
        self._stepper = Stepper(self, kind, defaults)
        self._failure: Exception | None = None
        self.inner = self._stepper.inner
        self._try = functools.partial(require_separable, type(self.inner).__name__, kind, defaults=defaults)
        self._try(self._given)
        self._try_idle = functools.partial(fault_of, kind, defaults=defaults, without_gradients=True)
        self._may_skip = False
        """Whether a trial has shown that `inner` leaves a parameter without a gradient alone."""
        self.defaults.update(self.inner.defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        given = [*self._given, dict(self.param_groups[-1])]
        if hasattr(self, "inner"):
            try:
                self._try(given)
                self._stepper.add_group(self.param_groups[-1])
            except Exception:
                self.param_groups.pop()
                raise
        self._given, self._may_skip = given, False

    def state_dict(self) -> dict[str, Any]:
        return self._stepper.with_additions(self, super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective. Each owner must be given the state of its parameters, whoever owned them before."""
        numbers = (number for group in state_dict["param_groups"] for number in group["params"])
        entries = dict(zip(params_of(self), map(state_dict["state"].get, numbers), strict=False))
        if any(entries.values()):
            self._assign_owners()
            for (runtime, _), placed in self._by_place(lambda param: True).items():
                runtime.sync_ranks("loading the state of a distributed optimizer")
                self._check_state(runtime, {param: entries.get(param) for param in placed})
            self._check_state(None, {param: entries[param] for param in entries if not self._place(param)})
        super().load_state_dict(state_dict)
        for param in filter(entries.get, entries):
            self.state[param][OWNER] = self._global_owner(param)
        self._stepper.load_additions(self, state_dict)

    def __getstate__(self) -> dict[str, Any]:
        raise ShardingError("A distributed optimizer can't be copied or pickled. Use save_checkpoint.")

    # Owners

    def _place(self, param: Tensor) -> tuple[Runtime, Topology] | None:
        managed = managed_of(param)
        unit = unit_of(managed)
        if managed is None or unit is None or unit.settings.local_from is not None:
            return None
        if isinstance(param, ShardedTensor) and param._sharding.region:
            why = "was a DTensor" if param._sharding.split else "is not sharded by rows"
            raise ShardingError(
                f"distribute_optimizer can't give {managed.name} one owner, since it {why}. Use the "
                "optimizer by itself, which gathers the full matrix on each rank."
            )
        if managed.bucket is None:
            unit.root().prepare()
        assert managed.bucket is not None
        return managed.runtime, managed.bucket.topologies[0]

    def _by_place(self, wanted: Callable[[Tensor], bool]) -> dict[tuple[Runtime, Topology], list[Tensor]]:
        params = filter(wanted, params_of(self))
        places = {param: place for param in params if (place := self._place(param))}
        found = defaultdict(list)
        for param in sorted(places, key=_position):
            found[places[param]].append(param)
        return found

    def _assign_owners(self) -> None:
        new = self._by_place(lambda param: param not in self._owners)
        for (runtime, topology), params in new.items():
            self._ranks_of(runtime, topology)
            loads = self._loads.setdefault(topology, [0] * topology.size)
            costs = [cost_of(param.shape) * param.requires_grad for param in params]
            self._owners.update(zip(params, assign(costs, loads), strict=True))

    def _is_mine(self, param: Tensor) -> bool:
        place = self._place(param)
        return place is None or self._owners[param] == place[1].rank

    def _global_owner(self, param: Tensor) -> int | None:
        place = self._place(param)
        return place and self._ranks_of(*place)[self._owners[param]]

    def _ranks_of(self, runtime: Runtime, topology: Topology) -> list[int]:
        """The global ranks of `topology`.

        It is collective the first time, since a rank does not know the other replicas' groups.
        """
        if topology not in self._ranks:
            runtime.sync_ranks("choosing the owners of a distributed optimizer")
            mine = torch.tensor(runtime.comm.global_rank, device=topology.device)
            self._ranks[topology] = topology.replicas.stack(topology.shards.stack(mine)).flatten().tolist()
        return self._ranks[topology]

    def entry_for(self, param: Tensor, read: Callable[[], Any]) -> dict[str, Any]:
        """Collective. This rank's state of `param`, given a way to read the plain optimizer's."""
        self._assign_owners()
        return {OWNER: self._global_owner(param), **({WHOLE: read()} if self._is_mine(param) else {})}

    # Stepping

    @never_compiled
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._assign_owners()
        self._check_skipped()
        self._stepper.begin(self)
        by_place, self._failure = self._by_place(lambda param: param.grad is not None), None
        for (runtime, topology), params in by_place.items():
            runtime.sync_ranks("taking a step of a distributed optimizer")
            self._check_state(runtime, {param: self.state.get(param) for param in params})
            _follow_leader(runtime, topology, params)
            self._step_in_rounds(topology, params)
        own = [param for param in params_of(self) if param.grad is not None and not self._place(param)]
        if own or not self._stepper.was_called:
            self._step_full(own, [(param.detach(), param.grad) for param in own])
        self._finish(dict.fromkeys(runtime for runtime, _ in by_place))
        return loss

    def _check_skipped(self) -> None:
        """An owner gets only the parameters that have a gradient. All ranks know which those are."""
        if self._may_skip:
            return
        skipped = [p for p in params_of(self) if p.grad is None and self.state.get(p) and self._place(p)]
        if not (skipped and (managed := managed_of(skipped[0]))):
            return
        if fault := self._try_idle(self._given):
            raise ShardingError(
                f"{managed.name} has no gradient, so distribute_optimizer would skip it, but "
                f"{type(self.inner).__name__} {fault.reason}. Give it a gradient of zeros, or give the "
                "sharded parameters to the optimizer itself."
            ) from fault.cause
        self._may_skip = True

    def _finish(self, runtimes: Iterable[Runtime]) -> None:
        """Tell the others of an error, and of counters that advance only where a group was stepped."""
        failure, self._failure = self._failure, None
        numbers, told = self._stepper.changed_numbers(), list[dict[str, Any]]()
        for comm in (runtime.comm for runtime in runtimes):
            if not any(comm.control.bitwise_or(bytes([bool(failure or numbers)]))):
                continue
            said = comm.control.exchange([failure and repr(failure), numbers])
            for rank, (error, _) in zip(comm.ranks, said, strict=True):
                if error:
                    name = type(self.inner).__name__
                    raise ShardingError(f"{name}.step() failed on rank {rank}: {error}") from failure
            told += [theirs for _, theirs in said]
        if failure:
            raise failure
        self._stepper.finish(self, told)

    def _check_state(self, runtime: Runtime | None, entries: dict[Tensor, Any]) -> None:
        lost = any(entry and (WHOLE in entry) != self._is_mine(param) for param, entry in entries.items())
        if any(runtime.comm.control.bitwise_or(bytes([lost]))) if runtime else lost:
            raise ShardingError(
                "A distributed optimizer was given another rank's or a plain optimizer's state_dict(). Each "
                "rank has the state only of what it owns: use save_checkpoint and load_checkpoint."
            )

    def _step_in_rounds(self, topology: Topology, params: Sequence[Tensor]) -> None:
        """While the owners step one round, the next round's local shards arrive and the last one's return."""
        cuts = (
            managed.bucket.spec.layout.cuts[managed.index]
            for p in params
            if (managed := managed_of(p)) and managed.bucket
        )
        entries = [Owned(param, cut, self._owners[param]) for param, cut in zip(params, cuts, strict=True)]
        batches = rounds_of(entries, topology)
        rounds = [Round(batch, topology) for batch in batches]

        def fetch(at: int) -> Any:
            shards = {id(e.param): (_local(e.param), _local(cast(Tensor, e.param.grad))) for e in batches[at]}
            return rounds[at].fetch(shards)

        arriving, returning = fetch(0), None
        for at, now in enumerate(rounds):
            full_tensors = now.full_tensors(arriving)
            arriving = fetch(at + 1) if at + 1 < len(rounds) else None
            stepped = (
                self._step_full([entry.param for entry in now.mine], full_tensors) if full_tensors else []
            )
            if returning:
                self._store(rounds[at - 1].parts(returning))
            returning = now.give_back(stepped)
        assert returning is not None
        self._store(rounds[-1].parts(returning))

    def _step_full(
        self, params: Sequence[Tensor], full_tensors: Sequence[tuple[Tensor, Any]]
    ) -> list[Tensor]:
        """An owner whose optimizer raises must go on with the exchanges, or the others would wait for it."""
        homes = [_local(param).device for param in params]  # An offloaded parameter is stepped on the host.
        at_home = [
            (full.to(home), grad.to(home)) for (full, grad), home in zip(full_tensors, homes, strict=True)
        ]
        states = [self.state.get(param, {}).get(WHOLE) for param in params]
        try:
            with self._state_on_device(params):
                stepped = self._stepper.call(params, at_home, states)
                for param, (_, state) in zip(params, stepped, strict=True):
                    self.state[param] = {OWNER: self._global_owner(param), WHOLE: state}
        except Exception as error:
            self._failure = self._failure or error
            return [full for full, _ in at_home]
        return [full for full, _ in stepped]

    @contextlib.contextmanager
    def _state_on_device(self, params: Sequence[Tensor]) -> Iterator[None]:
        """For `offload_optimizer`. The parameters are those of one round, and so on one device."""
        if not (paged := list(filter(offloads_state, params))):
            yield
            return
        pager, device = pager_of(self), paged[0].device
        pager.begin(self)
        pager.fetch(self.inner, list(map(self.state.get, paged)), device)()
        try:
            yield
        finally:
            pager.evict(self.inner, list(map(self.state.get, paged)), device)
            pager.finish()

    def _store(self, parts: Sequence[tuple[Owned, Tensor]]) -> None:
        params, values = [entry.param for entry, _ in parts], []
        for entry, flat in parts:
            param, own = entry.param, _local(entry.param)
            part = flat.view(own.shape).to(own.device)
            values.append(wrap(part, param._sharding) if isinstance(param, ShardedTensor) else part)
            if not self._is_mine(param):
                self.state[param] = {OWNER: self._global_owner(param)}
                self._stepper.forget(param)
        foreach_copy(params, values)


def _follow_leader(runtime: Runtime, topology: Topology, params: Sequence[Tensor]) -> None:
    """Under `join`, copies replicated parameters and their gradients from a rank that still has data.

    A rank that has run out has not seen those gradients clipped or unscaled, and may own some.
    """
    if leader := runtime.schedule.leader:
        for param in params:
            if not isinstance(param, ShardedTensor):
                for tensor in (param, param.grad):
                    assert tensor is not None
                    shared = tensor.detach().contiguous()
                    topology.replicas.broadcast(shared, leader.rank)
                    tensor.detach().copy_(shared)
