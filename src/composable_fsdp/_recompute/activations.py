"""With `memory`, a module of `checkpoint_module` is recomputed, or offloads, only what does not fit."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._runtime.memory.choice import Use
from .._runtime.step.saved import push_hooks
from .._runtime.step.weights import Weight
from .._runtime.units.lookup import unit_around
from .._runtime.units.unit import Unit
from .._torch.autograd import (
    base_of,
    in_backward,
    in_functorch,
    is_checkpoints_hook,
    pop_saved_tensor_hooks,
    push_saved_tensor_hooks,
    saved_tensor_hooks,
    saved_tensor_hooks_allowed,
    version_of,
)
from .._torch.dtensor import is_dtensor, local_of
from .._torch.modules import untraced
from .._torch.tensors import is_dense
from .._tree import leaves
from .inputs import Offloading, Terms


def _name_of(unit: Unit, module: nn.Module) -> str:
    """Equal on all ranks, and different for the modules of different models."""
    if module is unit.module() and unit.handle.number >= 0:
        return str(unit.handle.number)
    numbers = [below.handle.number for below in unit.root().tree()]
    place = next((at for at, ref in enumerate(unit.root().subtree.modules) if ref() is module), -1)
    return f"{max(numbers)}.{place}"


def is_spared(unit: Unit, module: nn.Module) -> bool:
    """Whether this call keeps its activations. Inside another recomputation it must do as its forward did."""
    names = unit.runtime.executor.cache.unrecomputed
    return bool(names) and not _is_nested() and _name_of(unit, module) in names


@contextlib.contextmanager
def keeping(unit: Unit) -> Iterator[None]:
    """Around a spared forward. A rank that is short of memory keeps the activations on the host.

    It can't recompute by itself, since that would repeat any collective of the module's own on one rank only.
    """
    budget = unit.runtime.executor.cache.budget
    if not (budget and budget.is_short and saved_tensor_hooks_allowed()):
        yield
        return
    with torch.autograd.graph.save_on_cpu():
        is_pushed = push_hooks()  # Weights are gathered again, as always.
        try:
            yield
        finally:
            if is_pushed:
                pop_saved_tensor_hooks()


def offloading(module: nn.Module, path: str, inputs: Any) -> contextlib.AbstractContextManager[None]:
    """Around a call with `offload=True`. Inside another recomputation its inputs are not kept at all."""
    if _is_nested() or in_functorch() or not saved_tensor_hooks_allowed():
        return contextlib.nullcontext()
    unit = unit_around(module)
    if unit is None or (budget := unit.runtime.executor.cache.budget) is None:
        return Offloading(path, inputs, Terms())
    name, chosen = _name_of(unit, module), unit.runtime.executor.cache.choice.sizes
    is_chosen = (Use.INPUTS, name) in chosen or (Use.ACTIVATIONS, name) in chosen
    terms = Terms(lambda: is_chosen and not budget.is_short, functools.partial(budget.has_offloaded, name))
    return Offloading(path, inputs, terms)


def _is_nested() -> bool:
    hooks = saved_tensor_hooks()
    return in_backward() or bool(hooks and is_checkpoints_hook(hooks[0]))


def measured(unit: Unit, module: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """`forward`, for `checkpoint` to run. It tells the budget how many bytes autograd would have kept."""
    budget = unit.runtime.executor.cache.budget
    if budget is None or not budget.is_measuring or _is_nested():
        return forward
    is_first = [True]

    def run(*args: Any, **kwargs: Any) -> Any:
        if not (is_first and is_first.pop() and (hooks := saved_tensor_hooks())):
            return forward(*args, **kwargs)
        counter, buffers = _Counter(), _versions_of_buffers(module)
        for leaf in leaves((args, kwargs)):
            if isinstance(leaf, Tensor):
                counter.count(leaf)
        inputs = counter.size
        push_saved_tensor_hooks(counter.around(hooks[0]), hooks[1])
        try:
            output = forward(*args, **kwargs)
        finally:
            pop_saved_tensor_hooks()
        # A recomputation updates buffers a second time, so to leave it out would change them.
        size = counter.size - inputs if buffers == _versions_of_buffers(module) else math.inf
        budget.will_recompute(_name_of(unit, module), size)
        return output

    return run


def _versions_of_buffers(module: nn.Module) -> list[tuple[int, int]]:
    return [(id(buffer), 0 if buffer.is_inference() else version_of(buffer)) for buffer in module.buffers()]


class _Counter:
    """Adds up the memory behind tensors, each block once. Gathered weights are not kept, and don't count."""

    def __init__(self) -> None:
        self.size, self._seen = 0, WeakIdKeyDictionary()

    def count(self, tensor: Tensor) -> None:
        base = base_of(tensor)
        if isinstance(tensor if base is None else base, Weight | nn.Parameter):
            return
        tensor = local_of(tensor) if is_dtensor(tensor) else tensor
        if not is_dense(tensor):
            self.size += tensor.numel() * tensor.element_size()
        elif (storage := tensor.untyped_storage()) not in self._seen:
            self._seen[storage] = None
            self.size += storage.nbytes()

    def around(self, pack: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        """It passes for `pack`, so that units inside still know that they are being checkpointed."""

        @functools.wraps(pack)
        @untraced
        def count_and_pack(tensor: Tensor) -> Any:
            self.count(tensor)
            return pack(tensor)

        return count_and_pack
