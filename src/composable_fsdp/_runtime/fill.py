"""Gives values to a model that was built on the meta device, one module at a time.

Every rank draws each whole tensor from the same generator state, in the order of `Module.apply`, and
keeps its part. So the weights depend on neither the world size nor the units, and nothing is sent.
"""

import contextlib
import functools
import hashlib
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._errors import ShardingError
from .._tensor.parameter import OWN_ATTRIBUTES, ShardedParameter
from .._torch.autograd import version_of
from .._torch.modules import buffers_of, parameters_of
from .._torch.tensors import NO_TORCH_FUNCTION, become
from .scope import Spot, unit_at
from .slot import Slot, slot_of

if TYPE_CHECKING:
    from .unit import Unit

Init = Callable[[nn.Module], object]
_order = itertools.count()
_left_behind: list[Tensor] = []
_generator_lock = threading.RLock()
"""Ranks that are threads of one process, as on XLA, share the host's generator."""


def _canary(dtype: torch.dtype) -> Any:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return True if dtype == torch.bool else torch.iinfo(dtype).max - 42


def _blank(like: Tensor, device: torch.device) -> Tensor:
    return torch.full(like.shape, _canary(like.dtype), dtype=like.dtype, device=device)


def _is_blank(tensor: Tensor, original: Tensor) -> bool:
    """Whether anything is left of the canary. Small integers could be it by chance, so all must be."""
    if not tensor.numel() or (isinstance(tensor, _BlankBuffer) and tensor.loaded):
        return False
    if tensor.is_meta or tensor.is_floating_point() or tensor.is_complex():
        return tensor.is_meta or bool(tensor.isnan().any())
    is_ours = tensor is original or isinstance(tensor, _BlankBuffer)
    untouched = tensor.dtype != torch.bool or (is_ours and not version_of(tensor))
    return untouched and bool((tensor == _canary(tensor.dtype)).all())


class _BlankBuffer(Tensor):
    """Stays blank through `module.to_empty`, which would otherwise put garbage in its place."""

    loaded = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = NO_TORCH_FUNCTION(func, types, args, kwargs or {})
        if func is Tensor.copy_ and type(args[1]) is not cls:
            note_loaded(args[0])
        return _blank(result, result.device).as_subclass(cls) if func is torch.empty_like else result


def note_loaded(tensor: Tensor) -> None:
    """A buffer is about to be overwritten whole, with values that may look like the canary."""
    if isinstance(tensor, _BlankBuffer):
        tensor.loaded = True


@dataclass
class Unfilled:
    """What a unit needs for filling. Sharded parameters carry their own mark."""

    seed: tuple[int, dict[str, Tensor]] | None = None
    """When the unit was made, and the state of rank 0's generators then."""
    whole: list[tuple[Spot, Tensor]] = field(default_factory=list)
    """Buffers and parameters that each rank holds whole, with the blank that was put there."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def add_whole(self, spot: Spot, blanks: dict[int, Tensor], device: torch.device) -> None:
        """Move a tensor off the meta device, so that a load can write to it. Ties stay, by `blanks`."""
        tensor = spot.tensor
        if isinstance(tensor, nn.Parameter):
            if tensor.is_meta:
                become(tensor, nn.Parameter(_blank(tensor, device), tensor.requires_grad))
        else:
            blank = _blank(tensor, device).as_subclass(_BlankBuffer)
            spot.holder[spot.key] = blanks.setdefault(id(tensor), blank)
        self.whole.append((spot, spot.tensor))


def _generators(device: torch.device) -> dict[str, Any]:
    return (
        {"cpu": torch} if device.type == "cpu" else {"cpu": torch, "device": torch.get_device_module(device)}
    )


def generator_state(device: torch.device) -> dict[str, str]:
    """This rank's, as JSON."""
    states = {name: module.get_rng_state() for name, module in _generators(device).items()}
    if _left_behind and torch.equal(states["cpu"], _left_behind[0]):
        # Nothing was drawn since the last model was sharded, and two models must not start out alike.
        seed = int.from_bytes(hashlib.sha256(bytes(states["cpu"].tolist())).digest()[:7], "little")
        places = {"cpu": torch.device("cpu"), "device": device}
        states = {name: torch.Generator(places[name]).manual_seed(seed).get_state() for name in states}
    return {name: bytes(state.tolist()).hex() for name, state in states.items()}


def take_seed(state: dict[str, str]) -> tuple[int, dict[str, Tensor]]:
    torch.rand(1, device="cpu")
    _left_behind[:] = [torch.get_rng_state()]
    tensors = {
        name: torch.frombuffer(bytearray.fromhex(text), dtype=torch.uint8) for name, text in state.items()
    }
    return next(_order), tensors


@contextlib.contextmanager
def _seeded(states: dict[str, Tensor], device: torch.device) -> Iterator[None]:
    generators = {name: module for name, module in _generators(device).items() if name in states}
    before = {name: module.get_rng_state() for name, module in generators.items()}
    try:
        for name, module in generators.items():
            module.set_rng_state(states[name])
        yield
    finally:
        for name, module in generators.items():
            module.set_rng_state(before[name])


def _missing(units: list["Unit"]) -> dict[int, str]:
    """The names of the tensors that have no values, by their identity."""
    missing = {
        id(param): slot.name for unit in units for slot, (param, _) in unit.owned.items() if slot.unfilled
    }
    for unit in units:
        for spot, blank in unit.unfilled.whole:
            if spot.holder.get(spot.key) is not None and _is_blank(spot.tensor, blank):
                missing[id(spot.tensor)] = spot.name if unit.parent is None else f"{unit.name}.{spot.name}"
    return missing


def fill(root: "Unit", wanted: Slot | None = None) -> None:
    """Raises if `wanted`, or without it anything, is still unfilled afterwards."""
    units, module = root.tree(), root.module()
    seeded = [unit.unfilled for unit in units if unit.unfilled.seed]
    if seeded and module is not None and (missing := _missing(units)):
        first = min(seeded, key=lambda unfilled: unfilled.seed[0] if unfilled.seed else 0)
        assert first.seed is not None
        with (
            _generator_lock,
            root.runtime.while_filling(),
            _seeded(first.seed[1], first.device),
            _ordinary_mode(),
        ):
            root.runtime.before_write(root.name, 0)
            _Filler(set(missing), first.device).visit(module, None, None)
    missing = _missing(units)
    if names := list(missing.values()) if wanted is None else [wanted.name] * wanted.unfilled:
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        raise ShardingError(
            f"Nothing filled {', '.join(names[:4])}{more}, which came from the meta device. Load values "
            "for it, set it in its module's reset_parameters, or pass a param_init_fn that does."
        )
    if not missing:
        for unit in units:
            for spot, _ in unit.unfilled.whole:
                if isinstance(buffer := spot.holder.get(spot.key), _BlankBuffer):
                    vars(buffer).pop("loaded", None)
                    buffer.__class__ = Tensor  # type: ignore[assignment]
            unit.unfilled = Unfilled()


@contextlib.contextmanager
def _ordinary_mode() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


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


class _Filler:
    def __init__(self, missing: set[int], device: torch.device) -> None:
        self._missing, self._device = missing, device
        self._filled: set[int] = set()
        self._seen: set[int] = set()

    def visit(self, module: nn.Module, init: Init | None, family: Init | None) -> None:
        """`family` is how the nearest Hugging Face model around `module` initialises its parts."""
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
                self._run([functools.partial(init, module)], own, below, again=True)
            elif not init and calls:
                self._run(calls, own, below, again=False)

    def _run(self, calls: list[Any], own: list[Any], below: list[Any], *, again: bool) -> None:
        """The calls get blanks in place of the module's own tensors, and can't reach loaded ones below it."""
        blanks = {id(tensor): _like(tensor, _blank(tensor, self._device)) for *_, tensor in own}
        loaded = [entry for entry in below if id(entry[2]) not in self._missing]
        for holder, key, tensor in loaded:
            holder[key] = _like(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        for holder, key, tensor in own:
            holder[key] = blanks[id(tensor)]
        try:
            with self._device:
                for call in calls:
                    call()
            results = [(tensor, holder.get(key)) for holder, key, tensor in own]
        finally:
            for holder, key, tensor in (*own, *loaded):
                holder[key] = tensor
        for tensor, value in results:
            wanted = id(tensor) in self._missing and (again or id(tensor) not in self._filled)
            if wanted and value is not None and not _is_blank(value, blanks[id(tensor)]):
                self._filled.add(id(tensor))
                _store(tensor, value.detach())


def _store(tensor: Tensor, value: Tensor) -> None:
    slot = slot_of(tensor)
    if value.shape != tensor.shape:
        name = slot.name if slot else "a buffer"
        raise ShardingError(
            f"Initialisation gave {name} the shape {tuple(value.shape)}, not {tuple(tensor.shape)}."
        )
    if isinstance(tensor, ShardedParameter) and slot:
        tensor._part.copy_(tensor._place.part_of(value))
        slot.unfilled = False
    else:
        tensor.copy_(value)
