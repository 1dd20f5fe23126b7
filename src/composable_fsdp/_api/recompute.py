"""`checkpoint_module`."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import nn

from .._errors import ShardingError
from .._recompute.activations import is_spared, keeping, measured, offloading
from .._runtime.units.lookup import HOOKS
from .._torch.modules import never_compiled, not_compiled_itself
from .._tree import map_instances
from .._xla.barriers import checkpoint_lazily, lazy_tensors
from . import arguments
from .install import naming
from .policy import Policy, choose

M = TypeVar("M", bound=nn.Module)
ContextFn = Callable[[], tuple[Any, Any]]
Run = Callable[..., Any]
Values = tuple[Any, ...]


def checkpoint_module(
    module: M, *, policy: Policy = None, context_fn: ContextFn | None = None, offload: bool = False
) -> M:
    """Recompute `module`'s activations in backward instead of keeping them, in place.

    It may be called before or after `fully_shard`, or without it. With `memory`, a module is recomputed only
    if its activations do not fit.

    Args:
        module: Keeps its class, its names and its state dict.
        policy: Recompute the submodules that this matches, each by itself, instead of `module`.
        context_fn: As for `torch.utils.checkpoint`. `create_selective_checkpoint_contexts` makes one
            that keeps the results of chosen operations.
        offload: Keep the inputs in pinned host memory between forward and backward. An input moves once the
            program has dropped it, so a mask that all blocks share stays. With `memory`, only those move
            that do not fit.
    """
    with naming("checkpoint_module", module):
        if context_fn is not None and not callable(context_fn):
            raise arguments.wrong("context_fn", context_fn, "a function that returns two context managers")
        offload = arguments.flag("offload", offload)
        chosen = choose(module, policy) or [module]
        names = {id(sub): name or type(sub).__name__ for name, sub in module.named_modules()}
        for target in chosen:
            if isinstance(vars(target).get("forward"), Recomputed):
                raise ShardingError(
                    f"{names[id(target)]} is already recomputed. Call checkpoint_module once per module."
                )
            if type(target).forward is nn.Module.forward and "forward" not in vars(target):
                raise ShardingError(
                    f"{names[id(target)]} has no forward. Pass a policy that matches its children."
                )
        for target in chosen:
            forward = Recomputed(target, vars(target).get("forward"), context_fn)
            vars(target)["forward"] = forward.with_offload(names[id(target)]) if offload else forward
    return module


class Recomputed:
    """Replaces one module's `forward`. The module's hooks are outside it, and run once."""

    def __init__(
        self, module: nn.Module, forward: Callable[..., Any] | None, context_fn: ContextFn | None
    ) -> None:
        self._module, self._forward, self._context_fn = weakref.ref(module), forward, context_fn

    def with_offload(self, name: str) -> "Offloaded":
        module = self._module()
        assert module is not None
        return Offloaded(module, self._forward, self._context_fn, name)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The real forward. `inspect.signature` follows this, and Hugging Face reads that."""
        module = self._module()
        assert module is not None
        return self._forward or type(module).forward.__get__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.__wrapped__(*args, **kwargs)
        module = self._module()
        assert module is not None
        forward, hooks = self.__wrapped__, vars(module).get(HOOKS)
        if hooks and not torch.compiler.is_compiling() and hooks.unit.runtime.executor.cache.budget:
            if is_spared(hooks.unit, module):
                with keeping(hooks.unit):
                    return forward(*args, **kwargs)
            forward = measured(hooks.unit, module, forward)
        run: Run = functools.partial(_run, module, forward, list(kwargs))
        options: dict[str, Any] = {"context_fn": self._context_fn} if self._context_fn else {}
        # Tensors among the keyword arguments must be positional, for their device's random state to be kept.
        run, values = self._as_saved(run, (*args, *kwargs.values()))
        if "torch_xla" in sys.modules and lazy_tensors(values):
            return checkpoint_lazily(run, values, options)
        return torch.utils.checkpoint.checkpoint(run, *values, use_reentrant=False, **options)

    def _as_saved(self, run: Run, values: Values) -> tuple[Run, Values]:
        """The function and the arguments that `checkpoint` gets."""
        return run, values

    def __reduce__(self) -> Any:
        return Recomputed, (self._module(), self._forward, self._context_fn)


class Offloaded(Recomputed):
    """For `offload=True`. It stays outside a compiled graph, which then saves its inputs through our hook."""

    def __init__(
        self, module: nn.Module, forward: Callable[..., Any] | None, context_fn: ContextFn | None, name: str
    ) -> None:
        super().__init__(module, forward, context_fn)
        self._name = name

    @not_compiled_itself
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return Recomputed.__call__(self, *args, **kwargs)
        with self._context((args, kwargs)):
            return Recomputed.__call__(self, *args, **kwargs)

    @never_compiled
    def _context(self, inputs: Any) -> contextlib.AbstractContextManager[None]:
        if "torch_xla" in sys.modules and lazy_tensors(inputs):
            raise ShardingError(
                f"{self._name} has checkpoint_module(offload=True), which XLA does not support: its compiler "
                "decides where tensors lie. Leave offload out."
            )
        module = self._module()
        assert module is not None
        return offloading(module, self._name, inputs)

    def _as_saved(self, run: Run, values: Values) -> tuple[Run, Values]:
        """`checkpoint` would hold a tuple as it is, and so keep its tensors on the device."""
        if torch.compiler.is_compiling() or not any(map(_is_plain_tuple, values)):
            return run, values
        flat: list[Any] = []
        return functools.partial(_run_nested, run, _flatten(values, flat)), tuple(flat)

    def __reduce__(self) -> Any:
        return Offloaded, (self._module(), self._forward, self._context_fn, self._name)


def _is_plain_tuple(value: object) -> bool:
    return type(value) is tuple


def _flatten(value: Any, flat: list[Any]) -> Any:
    """Moves what nested tuples hold to `flat`. Returns the same tuples, of places in `flat`."""
    if _is_plain_tuple(value):
        return tuple(_flatten(item, flat) for item in value)
    flat.append(value)
    return len(flat) - 1


def _run_nested(run: Run, places: Any, *flat: Any) -> Any:
    return run(*map_instances(int, flat.__getitem__, places))


def _run(module: nn.Module, forward: Callable[..., Any], keywords: list[str], *values: Any) -> Any:
    split = len(values) - len(keywords)
    args, kwargs = values[:split], dict(zip(keywords, values[split:], strict=True))
    hooks = vars(module).get(HOOKS)
    if hooks is None or torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    with hooks.reopened():
        return forward(*args, **kwargs)
