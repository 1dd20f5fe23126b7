"""Records a rank's clipping and optimizer steps, so that ranks that have run out of data can repeat them.

Such a rank still owns its shards, so it must clip, scale and step as the others do. Operations that need no
message are logged, and sent with the next sync point. Each operation that does need a message gets a sync
point of its own.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._errors import ShardingError
from .._runtime.buckets.bucket import Bucket, stored_gradient
from .._runtime.optim.optimizers import last_step_of, params_of
from .._runtime.runtime import Runtime
from .._runtime.schedule.ops import SyncPoint
from .._runtime.step.protocols import Observer
from .._runtime.units.param import managed_of
from .._tensor import clipping, dispatch, reductions
from .._tensor.elementwise import is_model_code
from .._tensor.fallback import on_full_tensors, targets_of
from .._tensor.sharded import ShardedTensor
from .._tensor.views import view
from .._torch.tensors import Operator, tensors_in

_COLLECTIVE = (reductions.reduction, clipping.foreach_norms, reductions.unscale)


class NotEncodableError(Exception):
    """The value can't be sent to another rank as JSON."""


def cannot_follow(what: str) -> ShardingError:
    return ShardingError(
        f"Inside join, ranks that have finished can't repeat {what}. They can clip, scale and zero gradients "
        "and take optimizer steps without a closure. Do anything else to sharded tensors after the block."
    )


def identity_of(optimizer: Optimizer) -> list[Any]:
    """Equal for the same optimizer on all ranks."""
    managed_params = map(managed_of, params_of(optimizer))
    return [
        type(optimizer).__name__,
        hash(tuple((s.bucket.number, s.index) for s in managed_params if s and s.bucket)),
    ]


def positions_without_state(optimizer: Optimizer) -> list[int]:
    """The positions, among the optimizer's parameters, of the managed ones that have no state."""
    params = params_of(optimizer)
    return [at for at, param in enumerate(params) if managed_of(param) and not optimizer.state.get(param)]


class JoinRecorder(Observer):
    """Owns the log of this rank's operations on sharded tensors, and encodes their arguments as JSON.

    It records from the start of the `join` block. Once some rank has finished, it also announces each step
    and each collective operation at a sync point. It is paused when this rank has finished.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.entries: list[Any] = []
        """The operations since the last sync point that all ranks asked for."""
        self.paused = False
        self.scalers: dict[torch.amp.GradScaler, None] = {}
        """The scalers that the program has used inside the block."""
        self._action: Any = None
        self._locations: dict[int, tuple[Bucket, int]] = {}

    def buckets(self) -> list[Bucket]:
        return [bucket for route in self.runtime.executor.routes.values() if (bucket := route.bucket())]

    def note(self) -> dict[str, Any]:
        absent = [
            [bucket.number, index]
            for bucket in self.buckets()
            for index, ref in enumerate(bucket.params)
            if (param := ref()) is not None and stored_gradient(param) is None
        ]
        return {"entries": self.entries, "action": self._action, "absent": absent}

    # What is announced

    def observe_step(self, optimizer: Optimizer, closure: object) -> None:
        if self._is_followed():
            if closure is not None:
                raise cannot_follow("an optimizer step with a closure")
            scaling = {key: vars(optimizer).get(key) for key in ("grad_scale", "found_inf")}
            step = [
                identity_of(optimizer),
                self.past_of(optimizer),
                self.settings_of(optimizer),
                self.encode_all(scaling),
            ]
            self._announce("taking an optimizer step", "step", step)

    def observe_norm(self, grads: Sequence[Tensor], order: float, dtype: torch.dtype) -> None:
        if self._announces_norms():
            self._announce("clipping the gradients", "norm", self.encode([list(grads), order, dtype]))

    def observe_own_norm(self, bucket: Bucket, order: float, dtype: torch.dtype) -> None:
        if self._announces_norms():
            self._announce(
                "clipping ignored gradients", "own norm", [bucket.number, order, self.encode(dtype)]
            )

    def past_of(self, optimizer: Optimizer) -> list[Any]:
        """What tells an optimizer from others of the same type on the same parameters."""
        return [
            self.encode_all(optimizer.defaults),
            last_step_of(optimizer),
            positions_without_state(optimizer),
        ]

    def settings_of(self, optimizer: Optimizer) -> list[dict[str, Any]]:
        return [
            self.encode_all({k: v for k, v in group.items() if k != "params"})
            for group in optimizer.param_groups
        ]

    def _is_followed(self) -> bool:
        return self.runtime.schedule.leader is not None and not self.paused

    def _announces_norms(self) -> bool:
        """Not in a step's hooks, which a follower runs itself."""
        return self._is_followed() and not self.runtime.state.stepping

    def _announce(self, doing: str, kind: str, details: Any) -> None:
        self._action = [kind, details]
        try:
            self.runtime.schedule.ask(SyncPoint(doing, followed=True))
        finally:
            self._action = None

    def observe(self, func: Operator, args: Any, kwargs: Any) -> None:
        runtime, rule, tensors = self.runtime, dispatch.rule_for(func), list(tensors_in(args, kwargs))
        ours = any(
            isinstance(tensor, ShardedTensor) and tensor._sharding.runtime is runtime for tensor in tensors
        )
        if not ours or self.paused or runtime.state.stepping or runtime.computing() or rule is view:
            return
        writes = any(isinstance(target, ShardedTensor) for target in targets_of(func, args, kwargs))
        if not writes and (rule is on_full_tensors or is_model_code(tensors)):
            return
        if isinstance(args[0], list) and not any(isinstance(value, list) for value in args[1:]):
            args = [tensor for tensor in args[0] if isinstance(tensor, ShardedTensor)], *args[1:]
        try:
            entry = [
                str(func),
                self.encode(list(args)),
                {key: self.encode(value) for key, value in kwargs.items()},
            ]
        except NotEncodableError:
            entry = None
        what = f"{func} on a sharded tensor"
        if entry and rule in _COLLECTIVE:
            if self._is_followed():
                self._announce(f"running {func} on gradients", "operation", entry)
        elif self._is_followed() and not (entry and writes):
            raise cannot_follow(what)
        else:
            self.entries.append(entry if entry and writes else [what])

    def observe_scaler(self, scaler: torch.amp.GradScaler) -> None:
        self.scalers[scaler] = None

    def observe_sync(self) -> None:
        self.entries = []

    def observe_assignment(self, name: str) -> None:
        if self.paused or self.runtime.state.stepping or self.runtime.computing():
            return
        if self._is_followed():
            raise cannot_follow(f"an assignment to {name}")
        self.entries.append([f"an assignment to {name}"])

    # Values as JSON

    def encode(self, value: Any) -> Any:
        if isinstance(value, ShardedTensor):
            return {"grad": self._name_gradient(value)}
        if isinstance(value, Tensor) and value.numel() == 1:
            for streams in self.runtime.executor.devices:
                streams.synchronize()  # A number on the host may be a copy that is still under way.
            return {"tensor": value.tolist(), "of": str(value.dtype), "on": value.device.type}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value)}
        if isinstance(value, tuple):
            return {"tuple": self.encode(list(value))}
        if isinstance(value, list):
            return [self.encode(item) for item in value]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise NotEncodableError

    def encode_all(self, values: dict[str, Any]) -> dict[str, Any]:
        """Those of `values` that can be encoded."""
        received = {}
        for key, value in values.items():
            with contextlib.suppress(NotEncodableError):
                received[key] = self.encode(value)
        return received

    def decode(self, encoded: Any) -> Any:
        if isinstance(encoded, list):
            return [self.decode(item) for item in encoded]
        if not isinstance(encoded, dict):
            return encoded
        if "grad" in encoded:
            param = self.parameter(*encoded["grad"])
            return None if param is None else stored_gradient(param)
        if "tuple" in encoded:
            return tuple(self.decode(encoded["tuple"]))
        dtype = getattr(torch, encoded["of" if "of" in encoded else "dtype"].removeprefix("torch."))
        if "tensor" not in encoded:
            return dtype
        own = (topology.device for topology in self.runtime.executor.topologies)
        device = next((device for device in own if device.type == encoded["on"]), encoded["on"])
        return torch.tensor(encoded["tensor"], dtype=dtype, device=device)

    def parameter(self, number: int, index: int) -> Tensor | None:
        bucket = self.runtime.executor.routes[number].bucket()
        return bucket.params[index]() if bucket else None

    def _name_gradient(self, tensor: ShardedTensor) -> list[int]:
        if id(tensor._sharding) not in self._locations:
            self._locations = {
                id(getattr(ref(), "_sharding", None)): (bucket, index)
                for bucket in self.buckets()
                for index, ref in enumerate(bucket.params)
            }
        bucket, index = self._locations.get(id(tensor._sharding), (None, 0))
        param = bucket.params[index]() if bucket else None
        grad = None if param is None else stored_gradient(param)
        if bucket is None or type(grad) is not ShardedTensor or grad._local is not vars(tensor).get("_local"):
            raise NotEncodableError
        return [bucket.number, index]
