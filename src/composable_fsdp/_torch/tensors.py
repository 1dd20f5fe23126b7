"""Tensors, their storage and their dispatch."""

import contextlib
import importlib
import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, cast

import torch
import torch.utils._python_dispatch
from torch import Tensor

from .autograd import in_functorch

Operator = torch._ops.OpOverload
DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
_C: Any = torch._C
_torch: Any = torch

COMPOSITE = _C.DispatchKey.CompositeImplicitAutograd
NO_TORCH_FUNCTION: Any = _C._disabled_torch_function_impl
make_subclass: Callable[..., Any] = Tensor._make_subclass
use_count: Callable[[Tensor], int] = _C.TensorBase._use_count
class_slot: Any = vars(object)["__class__"]
is_xla: Callable[[Tensor], bool] = attrgetter("is_xla")
native_data: Any = _C.TensorBase.data
native_grad: Any = _C.TensorBase.grad
native_grad_dtype: Any = getattr(_C.TensorBase, "grad_dtype", None)  # from torch 2.10 on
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


_new_versions = itertools.count(1 << 10, 1 << 6)
"""Far enough apart for a forward's own edits."""


def renew_versions(tensors: Sequence[Tensor]) -> int:
    """Give copies of weights a version that none has had, and return it.

    A program may keep what it derives from a weight until the version changes. A new tensor's is always 0.
    """
    version = next(_new_versions) % 2**31
    _C._autograd._unsafe_set_version_counter(tuple(tensors), (version,) * len(tensors))
    return version


def make_wrapper(kind: type, shape: Sequence[int], *, guarded: bool = True, **options: Any) -> Any:
    """A tensor with no memory. C code that asks for its pointer raises, and does not read address 0."""
    wrapper = _torch.Tensor._make_wrapper_subclass(kind, shape, **options)
    if guarded:
        _C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def is_compiler_looking() -> bool:
    """Whether this thread is compiling. The compiler takes a DTensor apart by what only a real one has."""
    return torch._guards.CompileContext.try_get() is not None


def is_traced(tensor: Tensor) -> bool:
    """Whether a local shard, otherwise a plain tensor, is a fake one that the compiler is tracing."""
    return type(tensor) is not Tensor


def untraceable(func: Operator) -> Exception:
    """The error at which the compiler breaks its graph, and runs the operation itself."""
    error: Exception = _torch._subclasses.fake_tensor.UnsupportedOperatorException(func)
    return error


def on_own_storage(part: Tensor) -> Tensor:
    """The same memory, cut out of its bucket. Otherwise `torch.save` would write the whole bucket, or fail on
    a DTensor at an offset, and safetensors would take neighbours for tied weights.
    """
    if not part.numel():
        return part.new_empty(part.shape)
    start = int(part.storage_offset()) * part.element_size()
    storage: torch.UntypedStorage = part.untyped_storage()[start : start + part.nbytes]
    return part.new_empty(0).set_(storage, 0, part.shape, part.stride())


def storage_holders(storage: torch.UntypedStorage) -> int:
    """How many tensors use `storage`."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def writes_to_storage(lazy: Tensor) -> int:
    """A count that changes with each write to a lazy tensor, also through the `.data` of a view."""
    is_counted = _torch._is_functional_tensor(lazy)  # unless XLA_DISABLE_FUNCTIONALIZATION is set
    return int(_torch._functionalize_mutation_counter(lazy) if is_counted else lazy._version)


def tensor_holders(tensor: Tensor) -> int:
    """How many views and autograd nodes refer to `tensor`."""
    return use_count(tensor) - 1


def is_dense(tensor: Tensor) -> bool:
    """Whether its values are just its elements in memory."""
    wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not (wrapper or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested)


CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def memory_format_of(tensor: Tensor) -> torch.memory_format | None:
    """Channels last, or `None`. A 1 by 1 kernel is contiguous too, and only its strides tell."""
    wanted = CHANNELS_LAST.get(tensor.ndim)
    if wanted is None or is_xla(tensor) or tensor.layout != torch.strided or tensor.shape[1] == 1:
        return None
    return wanted if tensor.is_contiguous(memory_format=wanted) and tensor.stride(-1) != 1 else None


def address_of(tensor: Tensor) -> int:
    """Where any tensor starts in memory, or 0 if it has none of its own."""
    with without_torch_function():
        return tensor.data_ptr() if is_dense(tensor) and _C._has_storage(tensor) else 0


def replay_view(view: Tensor, base: Tensor) -> Tensor:
    """The same view of another base."""
    return cast(Tensor, cast(Any, view)._view_func_unsafe(base))


def become(tensor: Tensor, other: Tensor) -> None:
    """Turn `tensor` into `other`, keeping its identity, attributes and hooks.

    `torch.utils.swap_tensors` drops the last two, and refuses the weak references that RNNs hold.
    """
    hooks, post_hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    _C._swap_tensor_impl(tensor, other)
    old, new = type(tensor), type(other)
    class_slot.__set__(tensor, new)
    class_slot.__set__(other, old)
    tensor.__dict__.update(other.__dict__)
    if hooks is not None:
        tensor._backward_hooks = hooks
    if post_hooks is not None:
        tensor._post_accumulate_grad_hooks = post_hooks


def allow_foreach(*types: type) -> None:
    """Let optimizers and `clip_grad_norm_` choose their foreach kernels for these tensor types."""
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        importlib.import_module(module)._foreach_supported_types.extend(types)


def tensors_in(args: Any, kwargs: Any) -> list[Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def mutated_arguments(func: Operator) -> list[tuple[int, str]]:
    """The position and name of each argument that `func` writes to."""
    arguments = enumerate(func._schema.arguments)
    return [(index, a.name) for index, a in arguments if a.alias_info is not None and a.alias_info.is_write]


def name_of(func: Operator) -> str:
    """`add_` for `aten.add_.Tensor`, and nothing for an operator that is not torch's own."""
    namespace, _, name = func._schema.name.partition("::")
    return name if namespace == "aten" else ""


def argument(func: Operator, args: Any, kwargs: Any, name: str) -> Any:
    """The value that a call gives to an argument, or `None` if `func` has no such argument."""
    for index, formal in enumerate(func._schema.arguments):
        if formal.name == name:
            return args[index] if index < len(args) else kwargs.get(name, formal.default_value)
    return None


class Unobserved:
    """The library's own work on plain tensors, hidden from autograd, inference mode and torch's modes.

    Selective checkpointing, for one, expects the same operations in forward and in recomputation. Only a
    dispatch mode that sets `sees_library` is not shut out.
    """

    __slots__ = ("_grad", "_guards")

    def __enter__(self) -> None:
        self._grad = torch.is_grad_enabled()  # first: a guard takes effect as it is made
        self._guards = guards = [_C._InferenceMode(False)] if torch.is_inference_mode_enabled() else []
        modes = _C._len_torch_dispatch_stack()
        if modes and not getattr(_C._get_dispatch_stack_at(modes - 1), "sees_library", False):
            guards.append(_C._DisableTorchDispatch())
        if _C._len_torch_function_stack():
            guards.append(_C.DisableTorchFunction())
        if in_functorch():
            guards.append(_C._DisableFuncTorch())
        for guard in guards:
            guard.__enter__()
        _C._set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        while self._guards:
            self._guards.pop().__exit__(None, None, None)
        _C._set_grad_enabled(self._grad)


_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


_ROW = 1021
"""A prime, so that rows of this length don't line up with a matrix's own."""


def fingerprint(tensor: Tensor) -> Tensor:
    """One integer on the tensor's device, which depends on each element's bits and on its position."""
    with Unobserved():
        values = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous().view(-1)
        bits = values.view(_BITS.get(values.dtype.itemsize, torch.int64))
        if bits.numel() > _ROW:  # Sums of rows and of columns keep the temporaries small.
            rows = bits[: bits.numel() // _ROW * _ROW].view(-1, _ROW)
            bits = torch.cat([rows.sum(0), rows.sum(1), bits[rows.numel() :]])
        if bits.numel() == 1:
            return bits.sum()
        places = torch.arange(1, bits.numel() + 1, device=bits.device)
        return (bits * (places * places * 48271 % 2147483647)).sum()


def sum_of_bits(tensor: Tensor) -> Tensor:
    """One integer on the tensor's device, which is the same on any hardware and takes no temporary."""
    bits = _BITS.get(tensor.dtype.itemsize, torch.int64)
    with Unobserved():
        return tensor.detach().contiguous().view(-1).view(bits).sum(dtype=bits)


def checksum(tensor: Tensor) -> Tensor:
    """One integer on the tensor's device, to compare with a later one of the same rank.

    The sum of the bits wraps around, and so misses the halving of 512 floats. The floats' own sums show that.
    They are taken by rows, so that they don't depend on the number of threads.
    """
    with Unobserved():
        values = tensor.detach().contiguous().view(-1)
        if not values.is_floating_point() or values.dtype.itemsize == 1:
            return sum_of_bits(values)
        in_rows = values.numel() // _ROW * _ROW
        row_sums = values[:in_rows].view(-1, _ROW).sum(1, dtype=values.dtype)
        last_sum = values[in_rows:].sum(dtype=values.dtype)
        return sum_of_bits(values) + sum_of_bits(row_sums) + sum_of_bits(last_sum)
