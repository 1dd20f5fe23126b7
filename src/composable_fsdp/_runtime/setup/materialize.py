"""Gives values to a model that was built on the meta device, one module at a time.

Every rank draws each full tensor from the same generator state, in the order of `Module.apply`, and keeps its
local shard. So the weights depend on neither the world size nor the units, and nothing is sent.

An uninitialized tensor holds a canary value, such as NaN, which shows what an initialiser has left out.
"""

import contextlib
import functools
import hashlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._errors import ShardingError
from ..._tensor.parameter import OWN_ATTRIBUTES, ShardedParameter
from ..._torch.autograd import version_of
from ..._torch.generators import generator_states, set_generator_states
from ..._torch.modules import buffers_of, parameters_of
from ..._torch.tensors import NO_TORCH_FUNCTION, become
from ..units.lookup import unit_at
from ..units.param import ManagedParam, managed_of
from ..units.refs import TensorRef
from ..units.unit import Uninitialized, Unit

Init = Callable[[nn.Module], object]
_order = itertools.count()
_left_behind: dict[str, Tensor] = {}
_generator_lock = threading.RLock()
"""Ranks that are threads of one process, as on XLA, share the host's generator."""


def _canary(dtype: torch.dtype) -> Any:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return True if dtype == torch.bool else torch.iinfo(dtype).max - 42


def _canaries_like(like: Tensor, device: torch.device) -> Tensor:
    return torch.full(like.shape, _canary(like.dtype), dtype=like.dtype, device=device)


def _is_uninitialized(tensor: Tensor, original: Tensor) -> bool:
    """Whether any canary is left. An integer could equal it by chance, so there all elements must."""
    if not tensor.numel() or (isinstance(tensor, _UninitializedBuffer) and tensor.loaded):
        return False
    if tensor.is_meta or tensor.is_floating_point() or tensor.is_complex():
        return tensor.is_meta or bool(tensor.isnan().any())
    is_ours = tensor is original or isinstance(tensor, _UninitializedBuffer)
    untouched = tensor.dtype != torch.bool or (is_ours and not version_of(tensor))
    return untouched and bool((tensor == _canary(tensor.dtype)).all())


class _UninitializedBuffer(Tensor):
    """A buffer that keeps its canary through `module.to_empty`, which would otherwise leave garbage."""

    loaded = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = NO_TORCH_FUNCTION(func, types, args, kwargs or {})
        if func is Tensor.copy_ and type(args[1]) is not cls:
            note_loaded(args[0])
        return _canaries_like(result, result.device).as_subclass(cls) if func is torch.empty_like else result


class _UninitializedMeta(Tensor):
    """A meta tensor that `module.to_empty` fills with the canary, to show what an initialiser leaves out."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = NO_TORCH_FUNCTION(func, types, args, kwargs or {})
        if func is torch.empty_like:
            return _canaries_like(result, result.device)
        return result.as_subclass(cls) if func is Tensor.detach else result


def note_loaded(tensor: Tensor) -> None:
    """A buffer is about to be overwritten entirely, with values that may look like the canary."""
    if isinstance(tensor, _UninitializedBuffer):
        tensor.loaded = True


def leave_uninitialized(
    uninitialized: Uninitialized, ref: TensorRef, placeholders: dict[int, Tensor], device: torch.device
) -> None:
    """Move a full tensor off the meta device, so that a load can write to it. `placeholders` keeps ties."""
    tensor = ref.tensor
    if not isinstance(tensor, nn.Parameter):
        ref.holder[ref.key] = placeholders.setdefault(
            id(tensor), _canaries_like(tensor, device).as_subclass(_UninitializedBuffer)
        )
    elif tensor.is_meta:
        become(tensor, nn.Parameter(_canaries_like(tensor, device), tensor.requires_grad))
    uninitialized.full.append((ref, ref.tensor))


def _rng_states(device: torch.device) -> dict[str, Tensor]:
    """The states of the host's generator and of `device`'s, by device type."""
    return {each.type: state for each, state in generator_states([device]).items()}


def _seeded_state(kind: str, seed: int, device: torch.device) -> Tensor:
    if kind == "cpu":
        return torch.Generator().manual_seed(seed).get_state()
    module = torch.get_device_module(device)
    with torch.random.fork_rng(range(module.device_count()), device_type=kind):
        module.manual_seed_all(seed)
        return _rng_states(device)[kind]


def generator_state(device: torch.device) -> dict[str, str]:
    """The states of this rank's generators, as JSON."""
    states = _rng_states(device)
    for kind, state in states.items():
        if kind in _left_behind and torch.equal(state, _left_behind[kind]):
            # Nothing was drawn since the last model was sharded, and two models must not start out alike.
            seed = int.from_bytes(hashlib.sha256(bytes(state.tolist())).digest()[:7], "little")
            states[kind] = _seeded_state(kind, seed, device)
    return {kind: bytes(state.tolist()).hex() for kind, state in states.items()}


def take_seed(state: dict[str, str], device: torch.device) -> tuple[int, dict[str, Tensor]]:
    for kind in state:
        torch.rand(1, device="cpu" if kind == "cpu" else device)
    _left_behind.update(_rng_states(device))
    tensors = {
        kind: torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8) for kind, text in state.items()
    }
    return next(_order), tensors


@contextlib.contextmanager
def _seeded(states: dict[str, Tensor], device: torch.device) -> Iterator[None]:
    """Draw from `states`. `device` becomes the current one, since an initialiser may just say `"cuda"`."""
    before = generator_states([device])
    try:
        set_generator_states({each: states[each.type] for each in before if each.type in states})
        with (
            contextlib.nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)
        ):
            yield
    finally:
        set_generator_states(before)


def without_values(units: list[Unit]) -> dict[int, str]:
    """The names of the tensors that have no values, by their identity."""
    missing = {
        id(param): managed.name
        for unit in units
        for managed, param in unit.params.items()
        if managed.uninitialized
    }
    for unit in units:
        for ref, placeholder in unit.uninitialized.full:
            if ref.holder.get(ref.key) is not None and _is_uninitialized(ref.tensor, placeholder):
                missing[id(ref.tensor)] = ref.name if unit.parent is None else f"{unit.name}.{ref.name}"
    return missing


def materialize(root: Unit, wanted: ManagedParam | None = None) -> None:
    """Run the initialisers. Raises if `wanted`, or by default any tensor, is left uninitialized."""
    units, module = root.tree(), root.module()
    seeded = [unit.uninitialized for unit in units if unit.uninitialized.seed]
    if seeded and module is not None and (missing := without_values(units)):
        first = min(seeded, key=lambda uninitialized: uninitialized.seed[0] if uninitialized.seed else 0)
        assert first.seed is not None
        with (
            _generator_lock,
            root.runtime.state.materialize(),
            _seeded(first.seed[1], first.device),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            root.runtime.before_write(root.name, [m for unit in units for m, _ in unit.params.items()])
            _Materializer(set(missing), first.device).visit(module, None, None)
    missing = without_values(units)
    names = list(missing.values())
    if wanted is not None:
        names = [wanted.name] if wanted.uninitialized else []
    if names:
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        raise ShardingError(
            f"Nothing initialized {', '.join(names[:4])}{more}, which came from the meta device. Load values "
            "for it, set it in its module's reset_parameters, or pass a param_init_fn that does."
        )
    if not missing:
        for unit in units:
            for ref, _ in unit.uninitialized.full:
                if isinstance(buffer := ref.holder.get(ref.key), _UninitializedBuffer):
                    vars(buffer).pop("loaded", None)
                    buffer.__class__ = Tensor  # type: ignore[assignment]
            unit.uninitialized = Uninitialized()


def _own_tensors(module: nn.Module) -> list[tuple[dict[str, Any], str, Tensor]]:
    holders = parameters_of(module), buffers_of(module)
    return [
        (holder, key, tensor) for holder in holders for key, tensor in holder.items() if tensor is not None
    ]


def _like(tensor: Tensor, value: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        value = nn.Parameter(value, tensor.requires_grad)
    vars(value).update({key: item for key, item in vars(tensor).items() if key not in OWN_ATTRIBUTES})
    return value


class _Materializer:
    """Walks the modules, children first, and runs each one's initialiser on uninitialized full tensors."""

    def __init__(self, missing: set[int], device: torch.device) -> None:
        self._missing, self._device = missing, device
        self._initialized: set[int] = set()
        self._seen: set[int] = set()

    def visit(self, module: nn.Module, init: Init | None, family: Init | None) -> None:
        """`family` is how the nearest Hugging Face model around `module` initialises its submodules."""
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        if unit := unit_at(module):
            init = unit.settings.param_init_fn or init
        if hasattr(module, "config"):
            family = getattr(module, "_init_weights", family)
        for child in list(module.children()):
            self.visit(child, init, family)
        own = _own_tensors(module)
        below = [entry for submodule in list(module.modules())[1:] for entry in _own_tensors(submodule)]
        reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
        calls = [call for call in (reset, family and functools.partial(family, module)) if call]
        if any(id(tensor) in self._missing for *_, tensor in own or below):
            if init and own:
                calls = [functools.partial(init, module)]
                if not self._run(calls, own, below, self._device, again=True):
                    # It may act only on what it finds on the meta device, as it would under FSDP.
                    self._run(calls, own, below, torch.device("meta"), again=True)
            elif not init and calls:
                self._run(calls, own, below, self._device, again=False)

    def _run(
        self, calls: list[Any], own: list[Any], below: list[Any], device: torch.device, *, again: bool
    ) -> bool:
        """Run `calls` with uninitialized tensors in place of the module's own, and store what they set.

        They can't reach loaded tensors below the module. Returns whether they have initialised any tensor.
        """
        kind = _UninitializedMeta if device.type == "meta" else Tensor
        placeholders = {
            id(tensor): _like(tensor, _canaries_like(tensor, device).as_subclass(kind)) for *_, tensor in own
        }
        loaded = [entry for entry in below if id(entry[2]) not in self._missing]
        for holder, key, tensor in loaded:
            holder[key] = _like(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        for holder, key, tensor in own:
            holder[key] = placeholders[id(tensor)]
        try:
            with self._device:
                for call in calls:
                    call()
            results = [(tensor, holder.get(key)) for holder, key, tensor in own]
        finally:
            for holder, key, tensor in (*own, *loaded):
                holder[key] = tensor
        for tensor, value in results:
            wanted = id(tensor) in self._missing and (again or id(tensor) not in self._initialized)
            if wanted and value is not None and not _is_uninitialized(value, placeholders[id(tensor)]):
                self._initialized.add(id(tensor))
                _store(tensor, value.detach())
        return any(id(tensor) in self._initialized for tensor, _ in results)


def _store(tensor: Tensor, value: Tensor) -> None:
    managed = managed_of(tensor)
    if value.shape != tensor.shape:
        name = managed.name if managed else "a buffer"
        raise ShardingError(
            f"Initialisation gave {name} the shape {tuple(value.shape)}, not {tuple(tensor.shape)}."
        )
    if isinstance(tensor, ShardedParameter) and managed:
        tensor._local.copy_(tensor._sharding.shard_of(value))
        managed.uninitialized = False
    else:
        tensor.copy_(value)
