"""A rank that has reached the end of `join`: it serves the others and repeats their steps on its shards."""

import functools
import gc
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._tensor.unreduced import Unreduced
from .backward import END
from .gradients import store_gradient, stored_gradient
from .journal import Journal, cannot_follow, identity_of
from .norms import local_norm, sharded_norms
from .optimizers import last_step_of
from .schedule import JOINED
from .slot import slot_of

T = TypeVar("T")


def _all_live(kind: type[T]) -> list[T]:
    """`join` is given only the model, and a rank with no batch at all has never shown its optimizer."""
    gc.collect()  # What is left of the garbage differs between the ranks.
    frozen = gc.get_freeze_count()
    gc.unfreeze()
    live = [found for found in gc.get_objects() if issubclass(type(found), kind)]
    if frozen:
        gc.freeze()
    return live


class Shadow:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._runtime = journal, journal.runtime
        self._optimizers: dict[tuple[Any, ...], Optimizer] = {}
        self._scaled = False

    def follow_to_the_end(self) -> None:
        journal, schedule = self._journal, self._runtime.schedule
        journal.paused = True
        traffic, backward = self._runtime.traffic, self._runtime.backward
        traffic.offer = backward.take_held
        try:
            own_entries = self._follow()
        finally:
            traffic.offer = None
        backward.deliver(call_hooks=False)  # held gradients, if all had finished when they were sent
        if schedule.followed:
            self._settle(schedule.followed[0], own_entries)

    def _follow(self) -> list[Any]:
        """Returns what this rank has done since the last meeting but one."""
        journal, schedule = self._journal, self._runtime.schedule
        while True:
            own_entries = journal.entries
            if schedule.ask(JOINED) == [JOINED]:
                return own_entries
            assert schedule.followed is not None
            _, ask, note = schedule.followed
            self._catch_up(note, len(own_entries))
            if ask == END:
                self._runtime.backward.deliver(call_hooks=False)  # what they do is in the journal
            else:
                self._repeat(*note["action"])

    def _catch_up(self, note: dict[str, Any], done: int) -> None:
        for entry in note["entries"][done:]:
            self._operate(entry)
        for number, index in note["absent"]:
            param = self._journal.parameter(number, index)
            if param is not None and not isinstance(stored_gradient(param), Unreduced):
                store_gradient(param, None)

    @torch.no_grad()
    def _operate(self, entry: list[Any]) -> None:
        if len(entry) == 1:
            raise cannot_follow(entry[0])
        name, args, kwargs = entry
        func: Any = functools.reduce(getattr, name.split("."), torch.ops)
        self._scaled |= "unscale" in name
        func(*self._journal.hear(args), **{key: self._journal.hear(words) for key, words in kwargs.items()})

    def _repeat(self, kind: str, details: Any) -> None:
        hear = self._journal.hear
        if kind == "operation":
            self._operate(details)
        elif kind == "norm":
            sharded_norms(*hear(details))
        elif kind == "own norm":
            number, order, dtype = hear(details)
            topology = self._runtime.traffic.routes[number].topologies[0]
            nothing = local_norm([], order, topology.device, dtype)
            self._runtime.stack(topology, nothing, "clipping ignored gradients", across_replicas=True)
        else:
            self._step(*details)

    def _step(self, identity: list[Any], settings: list[dict[str, Any]], scaling: dict[str, Any]) -> None:
        optimizer = self._optimizer(identity)
        self._apply(optimizer, settings)
        given = {key: self._journal.hear(words) for key, words in scaling.items() if words is not None}
        for group in optimizer.param_groups:
            for param in group["params"]:
                if not slot_of(param):
                    param.grad = None  # an ignored parameter is this rank's own, and it has no batch
        vars(optimizer).update(given)
        try:
            optimizer.step()
        finally:
            for key in given:
                del vars(optimizer)[key]

    def _optimizer(self, identity: list[Any]) -> Optimizer:
        key = tuple(identity)
        if key not in self._optimizers:
            found = [
                found
                for found in _all_live(Optimizer)
                if _is_set_up(found) and identity_of(found) == identity
            ]
            if not found:
                raise cannot_follow(
                    f"a step of a {identity[0]} that rank {self._runtime.network.global_rank} lacks"
                )
            self._optimizers[key] = max(found, key=last_step_of)
        return self._optimizers[key]

    def _apply(self, optimizer: Optimizer, settings: list[dict[str, Any]]) -> None:
        for group, told in zip(optimizer.param_groups, settings, strict=True):
            group.update({key: self._journal.hear(words) for key, words in told.items()})

    # The end

    def _settle(self, leader: int, own_entries: list[Any]) -> None:
        """Make all that steers training equal to the last active rank's."""
        journal, network = self._journal, self._runtime.network
        exchange, leads = network.channel.exchange, network.rank == leader
        stepped = dict.fromkeys(tuple(key) for keys in exchange(list(self._optimizers)) for key in keys)
        optimizers = [self._optimizer(list(key)) for key in stepped]
        steering: list[Any] = []
        if optimizers:
            schedulers = _all_live(LRScheduler)
            steering = [
                s
                for optimizer in optimizers
                for s in schedulers
                if getattr(s, "optimizer", None) is optimizer
            ]
            steering.sort(key=lambda scheduler: type(scheduler).__name__)
        scalers = _all_live(torch.amp.GradScaler) if any(exchange(self._scaled)) else []
        mine = {
            **journal.note(),
            "entries": own_entries,
            "settings": [journal.settings_of(optimizer) for optimizer in optimizers],
            "schedulers": [journal.tell_all(vars(scheduler)) for scheduler in steering],
            "trainable": [
                [slab.number, index, param.requires_grad]
                for slab in journal.slabs()
                for index, ref in enumerate(slab.params)
                if (param := ref()) is not None
            ],
            "scalers": [scaler.state_dict() for scaler in scalers],
        }
        told = exchange(mine if leads else None)[leader]
        if not leads:
            self._catch_up(told, len(own_entries))
            for number, index, trainable in told["trainable"]:
                if (
                    number in self._runtime.traffic.routes
                    and (param := journal.parameter(number, index)) is not None
                ):
                    param.requires_grad_(trainable)
            for optimizer, settings in zip(optimizers, told["settings"], strict=True):
                self._apply(optimizer, settings)
            for scheduler, state in zip(steering, told["schedulers"], strict=False):
                vars(scheduler).update({key: journal.hear(words) for key, words in state.items()})
            for scaler, state in zip(scalers, told["scalers"], strict=False):
                scaler.load_state_dict(state)
        if optimizers:
            self._copy_replicas(leader, optimizers)

    def _copy_replicas(self, leader: int, optimizers: list[Optimizer]) -> None:
        """What happens to a plain parameter's gradient can't be observed, so the results are sent instead."""
        params = {id(p): p for o in optimizers for group in o.param_groups for p in group["params"]}
        for param in params.values():
            slab = slot.slab if (slot := slot_of(param)) and slot.runtime is self._runtime else None
            if slab is None or slab.shards.parts or slab.local_from is not None:
                continue
            replicas = slab.topologies[0].replicas
            states = [value for o in optimizers for value in o.state.get(param, {}).values()]
            for tensor in (param, param.grad, *states):
                if isinstance(tensor, Tensor) and tensor.numel():
                    shared = tensor.detach().to(replicas.device).contiguous()
                    replicas.broadcast(shared, leader)
                    tensor.detach().copy_(shared)


def _is_set_up(optimizer: Optimizer) -> bool:
    return isinstance(vars(optimizer).get("param_groups"), list)
