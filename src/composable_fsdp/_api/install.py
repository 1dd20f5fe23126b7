"""What `fully_shard` and `replicate` do once their arguments are checked."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ShardingError
from .._runtime.setup import build
from .._runtime.setup.scope import IGNORED, IGNORED_PARAMS, Claims
from .._runtime.units.lookup import unit_around, unit_at
from .._runtime.units.param import managed_of
from .._runtime.units.state import _State
from .._runtime.units.unit import Unit
from .._torch.modules import parameters_of
from . import arguments
from .global_hooks import hook_into_torch
from .state_dict_hooks import add_state_dict_hooks

_DONE = {"fully_shard": "sharded", "replicate": "replicated"}


@contextlib.contextmanager
def naming(api: str, module: object) -> Iterator[None]:
    """Say in any refusal which call it was."""
    if not isinstance(module, nn.Module):
        raise ShardingError(f"{api} takes an nn.Module, not a {type(module).__name__}.")
    try:
        yield
    except ShardingError as error:
        error.args = (f"{api}({type(module).__name__}): {error}",)
        raise


def refuse_second_call(api: str, module: nn.Module) -> None:
    unit = unit_around(module)
    if unit is None:
        return
    done, around = _DONE[unit.settings.api], unit.module()
    if around is module:
        also = "" if unit.settings.api == api else f", so it can't also be {_DONE[api]}"
        raise ShardingError(
            f"{unit.name} is already {done}{also}. Call {api} once per module, children first."
        )
    path = next((name for name, sub in unit.root().module().named_modules() if sub is module), None)  # type: ignore[union-attr]
    if path is not None:
        raise ShardingError(
            f"{path} lies in {unit.name}, which is already {done}. Call {api} on children first."
        )


def ignored_in(module: nn.Module, modules: Any, params: Any) -> tuple[list[nn.Module], list[Tensor]]:
    """The ignored modules, and all ignored parameters that no earlier call manages."""
    ignored = arguments.members_of("ignored_modules", modules, nn.Module, module.modules())
    if any(member is module for member in ignored):
        raise ShardingError("ignored_modules holds the module itself, which leaves nothing to do.")
    named: list[Any] = arguments.members_of("ignored_params", params, nn.Parameter, module.parameters())
    if managed := next(filter(None, map(managed_of, named)), None):
        raise ShardingError(f"ignored_params holds {managed.name}, which an earlier call already manages.")
    return ignored, [*named, *(p for member in ignored for p in member.parameters() if not managed_of(p))]


def compute_device(module: nn.Module, device: torch.device | None) -> torch.device:
    if device is None:
        arguments.warn_if_left_on_cpu(module)
    devices = (param.device for param in module.parameters() if param.device.type not in ("cpu", "meta"))
    return device or next(devices, torch.device("cpu"))


def install(
    roots: Sequence[nn.Module],
    state: _State,
    chosen: Sequence[nn.Module],
    ignored: tuple[list[nn.Module], list[Tensor]],
) -> None:
    ignored_modules, ignored_params = ignored
    below = [sub for root in roots for sub in list(root.modules())[1:]]
    marked = [*ignored_modules, *(sub for sub in below if IGNORED in vars(sub))]
    left_alone = {id(sub) for member in marked for sub in member.modules()}
    wanted = {id(sub) for sub in chosen if id(sub) not in left_alone and not unit_around(sub)}
    wanted.update(map(id, roots))
    seen: set[int] = set()
    units = {
        id(sub): state._new_unit(sub)
        for root in roots
        for sub in children_first(root, seen)
        if id(sub) in wanted
    }
    identities = set(map(id, ignored_params))
    hook_into_torch()
    claims = Claims(units, {}, identities | set(map(id, ignored_modules)))
    build.install([units[id(root)] for root in roots], claims)
    for root in roots:
        add_state_dict_hooks(root)
    for member in ignored_modules:
        if not unit_at(member):
            vars(member)[IGNORED] = True
    if identities:
        for sub in (*roots, *below):
            if keys := {key for key, param in parameters_of(sub).items() if id(param) in identities}:
                vars(sub)[IGNORED_PARAMS] = keys | vars(sub).get(IGNORED_PARAMS, set())


def finish_setup(units: Sequence[Unit]) -> None:
    """Collective. Sets up the models of `units` now, if they have changed or still wait for their values."""
    for root in dict.fromkeys(unit.root() for unit in units):
        if root.needs_setup:
            root.prepare()


def children_first(module: nn.Module, seen: set[int]) -> Iterator[nn.Module]:
    seen.add(id(module))
    for child in module.children():
        if id(child) not in seen:
            yield from children_first(child, seen)
    yield module
