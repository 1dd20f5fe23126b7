"""A rank at the end of `join`: it takes part in the others' ops, and repeats their steps on its shards."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._errors import RankMismatchError, ShardingError
from .._runtime.buckets.bucket import store_gradient, stored_gradient
from .._runtime.optim.optimizers import last_step_of, params_of
from .._runtime.schedule.ops import JOINED
from .._runtime.step.backward import END
from .._runtime.units.param import managed_of
from .._tensor.clipping import local_norm, sharded_norms
from .._tensor.unreduced import Unreduced
from .counterparts import Counterparts, describe_scaler, schedulers_of
from .recorder import JoinRecorder, cannot_follow, identity_of


class JoinFollower:
    """Runs on a rank from the end of its `join` block until all ranks are there.

    While it follows, it takes part in gathers and reductions, and repeats what the leader has recorded. Then
    it settles: learning rates, schedulers, scalers and replicated parameters become the leader's.
    """

    def __init__(self, recorder: JoinRecorder) -> None:
        self._recorder, self._runtime = recorder, recorder.runtime
        self._counterparts = Counterparts(recorder)
        self._stepped: dict[Optimizer, None] = {}

    def follow_to_the_end(self) -> None:
        recorder, schedule = self._recorder, self._runtime.schedule
        recorder.paused = True
        executor, backward = self._runtime.executor, self._runtime.backward
        executor.has_joined = True
        try:
            own_entries = self._follow()
        finally:
            executor.has_joined = False
        backward.deliver(call_hooks=False)  # held gradients, if all had finished when they were sent
        if schedule.leader:
            self._settle(schedule.leader.rank, own_entries)

    def _follow(self) -> list[Any]:
        """Follow until all ranks have joined. Returns this rank's log from before the last sync point."""
        recorder, schedule = self._recorder, self._runtime.schedule
        while True:
            own_entries = recorder.entries
            if schedule.ask(JOINED) == [JOINED]:
                return own_entries
            assert schedule.leader is not None
            _, request, note = schedule.leader
            self._catch_up(note, len(own_entries))
            if request == END:
                self._runtime.backward.deliver(call_hooks=False)  # the leader has recorded their work
            else:
                self._repeat(*note["action"])

    def _catch_up(self, note: dict[str, Any], done: int) -> None:
        for entry in note["entries"][done:]:
            self._operate(entry)
        for number, index in note["absent"]:
            param = self._recorder.parameter(number, index)
            if param is not None and not isinstance(stored_gradient(param), Unreduced):
                store_gradient(param, None)

    @torch.no_grad()
    def _operate(self, entry: list[Any]) -> None:
        if len(entry) == 1:
            raise cannot_follow(entry[0])
        name, args, kwargs = entry
        func: Any = functools.reduce(getattr, name.split("."), torch.ops)
        func(
            *self._recorder.decode(args),
            **{key: self._recorder.decode(encoded) for key, encoded in kwargs.items()},
        )

    def _repeat(self, kind: str, details: Any) -> None:
        decode = self._recorder.decode
        if kind == "operation":
            self._operate(details)
        elif kind == "norm":
            grads, order, dtype = decode(details)
            sharded_norms(grads[0]._sharding, [grad._local for grad in grads], order, dtype)
        elif kind == "own norm":
            number, order, dtype = decode(details)
            topology = self._runtime.executor.routes[number].topologies[0]
            nothing = local_norm([], order, topology.device, dtype)
            self._runtime.stack(topology, nothing, "clipping ignored gradients", across_replicas=True)
        else:
            self._step(*details)

    def _step(
        self, identity: list[Any], past: list[Any], settings: list[dict[str, Any]], scaling: dict[str, Any]
    ) -> None:
        optimizer = self._counterparts.optimizer(identity, past, settings)
        self._stepped[optimizer] = None
        self._apply(optimizer, settings)
        given = {
            key: self._recorder.decode(encoded) for key, encoded in scaling.items() if encoded is not None
        }
        for param in params_of(optimizer):
            if not managed_of(param):
                param.grad = None  # an ignored parameter is this rank's own, and it has no batch
        vars(optimizer).update(given)
        try:
            optimizer.step()
        finally:
            for key in given:
                del vars(optimizer)[key]

    def _apply(self, optimizer: Optimizer, settings: list[dict[str, Any]]) -> None:
        for group, received in zip(optimizer.param_groups, settings, strict=True):
            group.update({key: self._recorder.decode(encoded) for key, encoded in received.items()})

    # The end

    def _settle(self, leader: int, own_entries: list[Any]) -> None:
        """Make all that steers training equal to the last active rank's."""
        comm = self._runtime.comm
        exchange, leads = comm.control.exchange, comm.rank == leader
        followed = [
            entry
            for said in exchange([[identity_of(o), last_step_of(o)] for o in self._stepped])
            for entry in said
        ]
        mine = self._describe_end(followed, own_entries) if leads else None
        received = exchange(mine)[leader]
        report, optimizers = None, []
        try:
            optimizers = [self._counterparts.optimizer(*entry) for entry in received["optimizers"]]
            if not leads:
                self._adopt(received, optimizers, len(own_entries))
        except ShardingError as error:
            report = str(error)
        if problem := next(filter(None, exchange(report)), None):
            raise RankMismatchError(problem)
        if optimizers:
            self._copy_replicas(leader, optimizers)

    def _describe_end(self, followed: list[Any], own_entries: list[Any]) -> dict[str, Any]:
        recorder = self._recorder
        optimizers = self._counterparts.last_stepped(followed)
        return {
            **recorder.note(),
            "entries": own_entries,
            "optimizers": [
                [identity_of(o), recorder.past_of(o), recorder.settings_of(o)] for o in optimizers
            ],
            "schedulers": [recorder.encode_all(vars(scheduler)) for scheduler in schedulers_of(optimizers)],
            "trainable": [
                [bucket.number, index, param.requires_grad]
                for bucket in recorder.buckets()
                for index, ref in enumerate(bucket.params)
                if (param := ref()) is not None
            ],
            "scalers": [[describe_scaler(scaler), scaler.state_dict()] for scaler in recorder.scalers],
        }

    def _adopt(self, end: dict[str, Any], optimizers: list[Optimizer], done: int) -> None:
        recorder, routes = self._recorder, self._runtime.executor.routes
        self._catch_up(end, done)
        for number, index, trainable in end["trainable"]:
            if number in routes and (param := recorder.parameter(number, index)) is not None:
                param.requires_grad_(trainable)
        for optimizer, (*_, settings) in zip(optimizers, end["optimizers"], strict=True):
            self._apply(optimizer, settings)
        for scheduler, state in zip(schedulers_of(optimizers), end["schedulers"], strict=False):
            vars(scheduler).update({key: recorder.decode(encoded) for key, encoded in state.items()})
        for description, state in end["scalers"]:
            if (scaler := self._counterparts.scaler(*description)) is not None:
                scaler.load_state_dict(state)

    def _copy_replicas(self, leader: int, optimizers: list[Optimizer]) -> None:
        """Broadcast the leader's replicated parameters, with their gradients and optimizer state.

        Operations on a plain parameter's gradient can't be observed, so they can't be repeated.
        """
        params = {id(p): p for optimizer in optimizers for p in params_of(optimizer)}
        for param in params.values():
            bucket = (
                managed.bucket
                if (managed := managed_of(param)) and managed.runtime is self._runtime
                else None
            )
            if bucket is None or bucket.shards.local_shards or bucket.local_from is not None:
                continue
            replicas = bucket.topologies[0].replicas
            states = [value for o in optimizers for value in o.state.get(param, {}).values()]
            for tensor in (param, param.grad, *states):
                if isinstance(tensor, Tensor) and tensor.numel():
                    shared = tensor.detach().to(replicas.device).contiguous()
                    replicas.broadcast(shared, leader)
                    tensor.detach().copy_(shared)
