"""Every private or version-dependent name of torch that the library uses."""

import contextlib
import copy
import datetime
import importlib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import torch.utils._python_dispatch
from torch import Tensor, nn

F = TypeVar("F", bound=Callable[..., Any])
Op = torch._ops.OpOverload
DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
Node = torch.autograd.graph.Node
BatchNorm = nn.modules.batchnorm._NormBase
_C: Any = torch._C
_torch: Any = torch

# Tensors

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
        self._guards = guards = [_C._InferenceMode(False)] if torch.is_inference_mode_enabled() else []
        if _C._len_torch_dispatch_stack():
            guards.append(_C._DisableTorchDispatch())
        if in_functorch():
            guards.append(_C._DisableFuncTorch())
        self._grad = torch.is_grad_enabled()
        for guard in guards:
            guard.__enter__()
        _C._set_grad_enabled(False)

    def __exit__(self, *error: object) -> None:
        while self._guards:
            self._guards.pop().__exit__(None, None, None)
        _C._set_grad_enabled(self._grad)


# Autograd

graph_task: Callable[[], int] = _C._current_graph_task_id
running_node: Callable[[], Node | None] = _C._current_autograd_node
will_run: Callable[[Node], bool] = _C._will_engine_execute_node
accumulates_all: Callable[[], bool] = _torch.autograd._is_checkpoint_valid
"""In a backward: false for `autograd.grad`, and for `backward(inputs=...)`."""
in_functorch: Callable[[], bool] = _C._are_functorch_transforms_active
in_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
push_saved_tensor_hooks: Callable[..., None] = _C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks: Callable[[], None] = _C._autograd._pop_saved_tensors_default_hooks
saved_tensor_hooks_allowed: Callable[[], bool] = _C._autograd._saved_tensors_hooks_is_enabled


post_accumulate_hooks: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_post_accumulate_grad_hooks")
gradient_hooks: Callable[[Tensor], dict[int, Any] | None] = attrgetter("_backward_hooks")
version_of: Callable[[Tensor], int] = attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")


def in_backward() -> bool:
    return graph_task() != -1


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    return cast(Any, _C._autograd._top_saved_tensors_default_hooks(False))  # type: ignore[no-any-return]


def after_backward(callback: Callable[[], None]) -> None:
    _torch.autograd.Variable._execution_engine.queue_callback(callback)


def run_when_ready(node: Node) -> None:
    """Have the engine run `node` as soon as its inputs are there, not in the order of creation."""
    cast(Any, node)._set_sequence_nr(2**63)


@contextlib.contextmanager
def outside_functorch() -> Iterator[None]:
    with _torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack():
        yield


def accumulator(param: Tensor) -> Node:
    """The node that receives a leaf's gradient. It lasts while it is held, even through a freeze."""
    trainable = param.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        param.requires_grad_(True)
        node = param.view_as(param).grad_fn.next_functions[0][0]  # type: ignore[union-attr]
        param.requires_grad_(trainable)
    return cast(Node, node)


# Modules and the compiler


def _callers_of(method: str) -> Iterator[object]:
    """The modules that are running `nn.Module`'s `method` in this thread."""
    code, frame = getattr(nn.Module, method).__code__, sys._getframe().f_back
    while frame is not None:
        if frame.f_code is code:
            yield frame.f_locals["self"]
        frame = frame.f_back


def grad_scaler_would_refuse_float16() -> bool:
    """Whether the caller was called by `GradScaler`, on its way to unscale gradients in place."""
    frame = sys._getframe(2)
    return frame.f_code.co_name == "_unscale_grads_" and not frame.f_locals.get("allow_fp16")


def optimizer_steps_running() -> int:
    """More than one if a `step` has called that of its base class, or of an optimizer that it wraps."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(
        frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"
        for frame in frames
    )


def dcp_wants_wholes() -> bool:
    """Whether torch's `get_state_dict` is running with `full_state_dict=True`, and so on all ranks.

    It gathers only DTensors, and would pass off one rank's part of any other type as the whole.
    """
    frame = sys._getframe().f_back
    while frame is not None and frame.f_globals.get("__name__") != "torch.distributed.checkpoint.state_dict":
        frame = frame.f_back
    return frame is not None and bool(getattr(frame.f_locals.get("info"), "full_state_dict", False))


def in_module_cast() -> bool:
    """Whether `module.to`, `module.half` or the like is running."""
    return any(True for _ in _callers_of("_apply"))


def running_calls(module: nn.Module | None) -> int:
    return sum(caller is module for caller in _callers_of("_call_impl"))


def copy_forward_hooks(original: nn.Module, twin: nn.Module, memo: dict[int, Any]) -> None:
    """Let hooks be registered on a deep copy that is still being made."""
    tables = {key: value for key, value in vars(original).items() if key.startswith("_forward_")}
    vars(twin).update(copy.deepcopy(tables, memo))


submodules_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
parameters_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffers_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")

WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module"})
"""The attributes under which `torch.compile` and torch's checkpoint wrapper hold a module."""
STATE_DICT_METADATA = "_metadata"


def forget_cached_weights(rnn: nn.RNNBase) -> None:
    rnn._flat_weights = [getattr(rnn, name, None) for name in rnn._flat_weights_names]


def mark_managed(module: nn.Module) -> None:
    """Hugging Face's `generate` reads this to keep all ranks decoding until the last is done.

    No other module gets the mark, because the speech encoders turn LayerDrop off when they see it.
    """
    if hasattr(type(module), "generate"):
        vars(module).update(_is_fsdp_managed_module=True, _fsdp_use_orig_params=True)


def hook_around_forward(module: nn.Module, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Register a first pre-hook with keywords, and a hook that is always called.

    The compiler guards on hooks' keys. torch's own are all different, so each block would be compiled anew.
    """
    module._forward_pre_hooks_with_kwargs[_HOOK_KEY] = module._forward_hooks_always_called[_HOOK_KEY] = True
    put_hooks_back([(module._forward_pre_hooks, module._forward_hooks, before, after)])


_HOOK_KEY = -1


def take_hooks_out(modules: Iterable[nn.Module | None]) -> list[tuple[Any, ...]]:
    """Remove the hooks of `hook_around_forward` for a while. A module with no hooks is called faster."""
    taken = []
    for module in modules:
        if module is not None and _HOOK_KEY in (pre := module._forward_pre_hooks):
            post = module._forward_hooks
            taken.append((pre, post, pre.pop(_HOOK_KEY), post.pop(_HOOK_KEY)))
    return taken


def put_hooks_back(taken: Sequence[tuple[Any, ...]]) -> None:
    for pre, post, before, after in taken:
        pre[_HOOK_KEY], post[_HOOK_KEY] = before, after
        pre.move_to_end(_HOOK_KEY, last=False)


def never_compiled(fn: F) -> F:
    """`torch.compiler.disable`, without importing the compiler before it is needed."""
    return cast(F, _torch._disable_dynamo(fn))


def untraced(fn: F) -> F:
    """For what torch calls back while a compiled function runs. Unlike `never_compiled` it costs nothing."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))
    return fn


def profiling() -> bool:
    return bool(_torch.autograd.profiler._is_profiler_enabled)


# Process groups

all_gather_single: Callable[..., Any] = (
    getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
)
reduce_scatter_single: Callable[..., Any] = (
    getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def timeout_of(group: dist.ProcessGroup) -> datetime.timedelta:
    backend: Any = group._get_backend(group._device_types[0])
    options = getattr(backend, "options", None)
    return getattr(options, "_timeout", dist.constants.default_pg_timeout)


def gloo_backend(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    """Connections of our own, which only the members have to ask for and torch does not register."""
    return cast(Any, dist).ProcessGroupGloo(store, rank, size, timeout)
