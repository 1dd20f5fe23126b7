"""FSDP2's private names that torch's other parts and other libraries read. Only `fsdp2` imports this.

They are few, and any other is an error: a name that was there and did nothing could change a result.
"""

import inspect
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from torch import nn
from torch.distributed._composable import contract as _decorator
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import fully_shard as _wrapper

from .._errors import ShardingError

_KEY = inspect.unwrap(_wrapper)
_CONTRACT: Any = inspect.getmodule(_decorator)
DEFINITIONS: dict[str, Any] = _KEY.__globals__
"""The globals of the module that defines torch's `fully_shard`."""
del _wrapper  # `install` would take it for a program's


class PrivateNameError(ShardingError, AttributeError):
    """An `AttributeError` too, so that `hasattr` still answers."""


def _refuse(doing: str, name: str) -> NoReturn:
    raise PrivateNameError(
        f"{name} is private to torch's FSDP2, and can't be {doing} on composable-fsdp's engine. Use the "
        "arguments of fully_shard and the methods of FSDPModule."
    )


class ParamGroup:
    """Stands for FSDP2's `FSDPParamGroup`."""

    def __init__(self, reshard_after_backward: bool) -> None:
        # axolotl reads it, to put it back after a tiled backward.
        vars(self)["reshard_after_backward"] = reshard_after_backward

    def __getattr__(self, name: str) -> NoReturn:
        _refuse("read", f"_fsdp_param_group.{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        # verl says that the group is idle, so that `reshard` will act. Ours always does.
        if (name, getattr(value, "name", None)) != ("_training_state", "IDLE"):
            _refuse("set", f"_fsdp_param_group.{name}")


class ShownState:
    """Stands for FSDP2's `FSDPState`. A subclass gives the three members that have no value here."""

    mp_policy: Any
    reduce_held: Callable[[], None]
    param_group: Callable[[], ParamGroup | None]

    __class__ = property(lambda _: DEFINITIONS["FSDPState"])
    """`_get_module_fsdp_state` asks `isinstance`. A true subclass would inherit methods that can't work."""

    def __getattr__(self, name: str) -> NoReturn:
        _refuse("read", f"FSDPState.{name}")

    @property
    def _mp_policy(self) -> Any:
        """NeMo Automodel asks a head in which dtype it computes."""
        return self.mp_policy

    @_mp_policy.setter
    def _mp_policy(self, value: Any) -> None:
        _refuse("set", "FSDPState._mp_policy")

    @property
    def _fsdp_param_group(self) -> ParamGroup | None:
        return self.param_group()

    _modules_to_run_forward = frozenset[nn.Module]()
    """torchtitan looks for a list of modules whose forward is half done. Here each is a unit of its own."""

    # A pipeline's stage runs every backward without a reduction, and then asks the state for one.

    _state_ctx = SimpleNamespace(all_states=())

    def _root_post_backward_final_callback(self) -> None:
        self.reduce_held()

    @property
    def _comm_ctx(self) -> object:
        """torch's schedules defer a stage's wait for its reduction only if no other stage has the same."""
        return self


def show_state(module: nn.Module, state: ShownState) -> None:
    """Let torch's `fully_shard.state` and its registry find it, and its `replicate` pass over the module."""
    vars(module).setdefault(_CONTRACT.STATE_KEY, {})[_KEY] = state
    vars(module).setdefault(_CONTRACT.REGISTRY_KEY, {})["fully_shard"] = _CONTRACT.RegistryItem()
    _module_state_mapping[module] = weakref.ref(state)  # type: ignore[arg-type]


def is_replicated_by_torch(module: nn.Module) -> bool:
    return "replicate" in vars(module).get(_CONTRACT.REGISTRY_KEY, ())
