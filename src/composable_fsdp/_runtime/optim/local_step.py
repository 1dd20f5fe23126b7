"""Has torch's elementwise optimizers step plain local shards, which spares the dispatch of each operation.

The step runs on a twin of the optimizer, whose parameters, gradients and state are the plain tensors inside
the real one's. The real optimizer is never changed, so a step that raises leaves nothing to undo. In any step
that is out of the ordinary, such as the first, the twin keeps the real tensors.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from ..._tensor.parameter import parameter_type
from ..._tensor.sharded import ShardedTensor
from ..._tensor.writes import before_write
from ..._torch.tensors import bump_versions

ELEMENTWISE = frozenset(
    {
        *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
        *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
    }
)
"""Not their subclasses, which may do anything."""

_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
"""The entries of their state that are one number."""
_ORDINARY = {
    parameter_type(keeps_low_precision_grads=False, offloaded=False, was_dtensor=was_dtensor)
    for was_dtensor in (False, True)
}


def twin_of(optimizer: Optimizer) -> Any:
    """It shares all attributes, until it is given groups and state of its own."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer))
    return twin


def with_twin(
    twin: Optimizer, fill: Callable[[Optimizer], None], closure: Callable[[], Any] | None
) -> tuple[Optimizer, Callable[[], Any]]:
    """The arguments for `step`. The closure fills the twin, once hooks and the program's closure have run."""

    def run_closure_and_fill() -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            fill(twin)
        return loss

    return twin, run_closure_and_fill


def fill_with_local_shards(twin: Optimizer) -> None:
    states = {id(param): state for param, state in twin.state.items()}
    groups: list[dict[str, Any]] = []
    local_states: dict[Tensor, Any] = {}
    stepped: defaultdict[object, list[ShardedTensor]] = defaultdict(list)
    counters: defaultdict[tuple[Any, torch.device], list[Tensor]] = defaultdict(list)
    for group in twin.param_groups:
        is_sgd = type(twin) is optim.SGD
        groups.append({**group, "params": (local_params := [])})
        for param in group["params"]:
            if (grad := param.grad) is None:
                continue
            state = states.get(id(param), {})
            is_new = group["momentum"] and state.get("momentum_buffer") is None if is_sgd else not state
            if is_new or group.get("differentiable"):
                return
            if type(param) in _ORDINARY:
                sharding, part = param._sharding, param._part
                if type(grad) is not ShardedTensor or grad._sharding is not sharding:
                    return
                if (grad._part.dtype, grad._part.device) != (part.dtype, part.device):
                    return
                state = dict(state)
                for key, value in state.items():
                    if type(value) is Tensor and key in _COUNTERS:
                        counters[sharding.runtime, value.device].append(value)
                    elif type(value) is not ShardedTensor:
                        return
                    elif value._sharding is sharding or value._sharding == sharding:
                        state[key] = value._part
                    else:
                        return
                stepped[sharding.runtime].append(param)
                param = part.detach()
                param.grad = grad._part
            elif isinstance(param, ShardedTensor):
                return
            local_params.append(param)
            local_states[param] = state
    for params in stepped.values():
        before_write(params)
        bump_versions(params)
    for (runtime, _), values in counters.items():
        runtime.require_equal(f"the weights by the step counts of {type(twin).__name__}", torch.stack(values))
    twin.param_groups, twin.state = groups, defaultdict(dict)
    twin.state.update(local_states)
