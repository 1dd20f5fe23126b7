"""Tensors, their storage and their dispatch."""

import contextlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.utils._python_dispatch
from torch import Tensor

from .autograd import in_functorch

Op = torch._ops.OpOverload
DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
_C: Any = torch._C
_torch: Any = torch

COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
NO_TORCH_FUNCTION: Any = _C._disabled_torch_function_impl
make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
make_subclass: Callable[..., Any] = Tensor._make_subclass
use_count: Callable[[Tensor], int] = _C.TensorBase._use_count
native_data: Any = _C.TensorBase.data
native_grad: Any = _C.TensorBase.grad
native_grad_fn: Any = _C.TensorBase.grad_fn
native_requires_grad: Any = _C.TensorBase.requires_grad
bump_versions: Callable[[Sequence[Tensor]], None] = _C._increment_version
chunk_cat: Callable[..., Tensor] = _torch._chunk_cat
foreach_add: Callable[..., None] = _torch._foreach_add_
foreach_copy: Callable[..., None] = _torch._foreach_copy_
foreach_mul: Callable[..., None] = _torch._foreach_mul_
foreach_norm: Callable[..., Sequence[Tensor]] = _torch._foreach_norm
without_torch_function: Callable[[], contextlib.AbstractContextManager[None]] = (
    _C.DisableTorchFunctionSubclass
)


def storage_holders(storage: torch.UntypedStorage) -> int:
    """How many tensors use `storage`."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def tensor_holders(tensor: Tensor) -> int:
    """How many views and autograd nodes refer to `tensor`."""
    return use_count(tensor) - 1


def replay_view(view: Tensor, base: Tensor) -> Tensor:
    """The same view of another base."""
    return cast(Tensor, cast(Any, view)._view_func_unsafe(base))


def become(tensor: Tensor, other: Tensor) -> None:
    """Turn `tensor` into `other`, keeping its identity, attributes and hooks.

    `torch.utils.swap_tensors` drops the last two, and refuses the weak references that RNNs hold.
    """
    hooks, post_hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    _C._swap_tensor_impl(tensor, other)
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    tensor.__dict__.update(other.__dict__)
    if hooks is not None:
        tensor._backward_hooks = hooks
    if post_hooks is not None:
        tensor._post_accumulate_grad_hooks = post_hooks


def allow_any_grad_dtype(tensor: Tensor) -> None:
    """Spare autograd's cast of each gradient to the parameter's dtype. torch 2.9 always casts."""
    if hasattr(Tensor, "grad_dtype"):
        cast(Any, tensor).grad_dtype = None


def allow_foreach(*types: type) -> None:
    """Let optimizers and `clip_grad_norm_` choose their foreach kernels for these tensor types."""
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        importlib.import_module(module)._foreach_supported_types.extend(types)


def mutated_arguments(func: Op) -> list[tuple[int, str]]:
    """The position and name of each argument that `func` writes to."""
    arguments = enumerate(func._schema.arguments)
    return [(index, a.name) for index, a in arguments if a.alias_info is not None and a.alias_info.is_write]


def name_of(func: Op) -> str:
    """`add_` for `aten.add_.Tensor`, and nothing for an operator that is not torch's own."""
    namespace, _, name = func._schema.name.partition("::")
    return name if namespace == "aten" else ""


def argument(func: Op, args: Any, kwargs: Any, name: str) -> Any:
    """The value that a call gives to an argument, or `None` if `func` has no such argument."""
    for index, formal in enumerate(func._schema.arguments):
        if formal.name == name:
            return args[index] if index < len(args) else kwargs.get(name, formal.default_value)
    return None


class Unobserved:
    """The library's own work on plain tensors, hidden from autograd, inference mode and dispatch modes.

    Selective checkpointing, for one, expects the same operations in forward and in recomputation.
    """

    __slots__ = ("_grad", "_guards")

    def __enter__(self) -> None:
        self._grad = torch.is_grad_enabled()  # first: a guard takes effect as it is made
        self._guards = guards = [_C._InferenceMode(False)] if torch.is_inference_mode_enabled() else []
        if _C._len_torch_dispatch_stack():
            guards.append(_C._DisableTorchDispatch())
        if in_functorch():
            guards.append(_C._DisableFuncTorch())
        for guard in guards:
            guard.__enter__()
        _C._set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        while self._guards:
            self._guards.pop().__exit__(None, None, None)
        _C._set_grad_enabled(self._grad)
