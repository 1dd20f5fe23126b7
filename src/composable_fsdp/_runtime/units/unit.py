"""A module whose parameters are gathered together."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..._errors import ShardingError
from ..._transport.streams import DeviceStreams
from ..buckets.bucket import GradientEdit
from ..runtime import Runtime
from ..schedule.checks import Mark
from ..step.handle import Handle
from ..step.weights import Reused, Weights
from .owned import OwnedParams
from .param import ManagedParam
from .refs import TensorRef
from .settings import Settings


def asleep_error(name: str, doing: str) -> ShardingError:
    return ShardingError(f"{name} is offloaded, so it can't {doing}. Do that after the offloaded block.")


class Barriers(Protocol):
    """Where a compiler is between a unit and its device, these keep it from undoing the resharding."""

    def gathering_after(self, tree: Any) -> AbstractContextManager[None]:
        """Gathers in this block wait for the tensors of `tree`."""

    def guard_outputs(self, output: Any, handle: Handle, *, reshards: bool) -> None:
        """End a unit's forward with a barrier, and start its backward with one."""


class Callbacks(NamedTuple):
    """What a unit needs from `setup`, which is built on units and so can't be imported here."""

    prepare: Callable[["Unit", bool], None]
    materialize: Callable[["Unit", ManagedParam | None], None]


@dataclass
class Subtree:
    """What an outermost forward needs to know about all units at and below its own. Set-up replaces it."""

    modules: list[weakref.ref[nn.Module]] = field(default_factory=list)
    entries: int = 0
    """How many submodules and parameters `modules` had."""
    plain_units: list[weakref.ref["Unit"]] = field(default_factory=list)
    gathers: bool = False
    """Whether any of the units needs the other ranks in forward."""


@dataclass
class Uninitialized:
    """What a unit from the meta device needs to be materialized. Sharded parameters carry their own mark."""

    seed: tuple[int, dict[str, Tensor]] | None = None
    """When the unit was made, and the state of rank 0's generators then."""
    full: list[tuple[TensorRef, Tensor]] = field(default_factory=list)
    """The unsharded buffers and parameters, each with the uninitialized tensor that was put in its place."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))


@dataclass
class Loading:
    """A unit that the ranks may still load in different ways. See Note [Uneven loading]."""

    is_uneven: bool
    """Whether something in its tree was on the meta device on some ranks only."""
    loaded: Counter[str] = field(default_factory=Counter)
    """How often `load_state_dict` has given each parameter a value."""
    began_at: Mark | None = None
    """Set while a load runs. The writes since then are left out of those that the ranks compare."""


class Unit:
    """Owns its parameters, the handle on their buckets, and its child units.

    A unit needs set-up when it is new, and again after a cast, a move, a deep copy or a new submodule. Once
    set up it is at rest, except while it is open for a forward or summoned by `summon_full_params`.

    Its module's hooks keep it alive. It refers to modules only weakly, so a dropped model is freed at once.
    """

    def __init__(
        self, module: nn.Module, state: object, settings: Settings, runtime: Runtime, callbacks: Callbacks
    ) -> None:
        self.module, self.name = weakref.ref(module), type(module).__name__
        self.state, self.settings, self.runtime, self._callbacks = state, settings, runtime, callbacks
        self.parent: weakref.ref[Unit] | None = None
        self.children: list[Unit] = []
        self.params = OwnedParams(lazy=runtime.comm.lockstep)
        self.handle = Handle(runtime.residents, self.name, strategy=settings.strategy)
        self.subtree, self.uninitialized = Subtree(), Uninitialized()
        self.needs_setup = False
        """Whether anything in this unit's tree may have changed since the last set-up."""
        self.is_open = self.summoned = False
        self.sleep: Callable[[str], None] | None = None
        """Set by `offloaded`, and told of each use that needs the device. Inside the block it raises."""
        self.loading: Loading | None = None
        self.checks: dict[Callable[[Unit], None], None] = {}
        """What is due before the next forward. A check that raises stays due."""
        self.sync = True
        """False under `no_sync`."""
        self.after_reduce: GradientEdit | None = None
        # Each set-up replaces the rest, which is what a forward needs to know about the modules.
        self.weights: list[Weights] = []
        self.reused = Reused()
        self.cast_buffers: list[tuple[dict[str, Any], str, torch.dtype]] = []
        """The buffers that a forward sees in another dtype than they are stored in."""
        self.recurrent: list[weakref.ref[nn.RNNBase]] = []
        self.inner_modules: list[weakref.ref[nn.Module]] = []
        """The submodules with hooks, which have nothing to do while the unit is open."""
        self.is_large_layer = False
        """Whether `policy="auto"` has made it a unit only to save memory. See `lending.py`."""
        self.large_layers: list[Unit] = []
        """The child units that have `is_large_layer` set."""
        self.dtype: torch.dtype | None = None
        """The dtype in which floating-point parameters compute, if there is only one."""
        self.weights_dtype: torch.dtype | None = None
        """The dtype of all weights that are gathered for its forward, if there is only one."""
        self.foreign_dtypes: frozenset[torch.dtype] = frozenset()
        """The other dtypes in which child units compute, and so return."""
        self.barriers: Barriers | None = None
        self.streams: DeviceStreams | None = None
        self.has_peers = False
        """Whether its model has DTensors or several meshes, so that ranks compute together."""

    # The tree

    def ancestors(self) -> Iterator["Unit"]:
        unit = self
        while parent := unit.parent and unit.parent():
            yield (unit := parent)

    def root(self) -> "Unit":
        return [self, *self.ancestors()][-1]

    def tree(self) -> list["Unit"]:
        """This unit and those below it, children first."""
        return list(dict.fromkeys([*(unit for child in self.children for unit in child.tree()), self]))

    def parameters(self) -> Iterator[Tensor]:
        """The parameters of this unit's tree."""
        return (param for unit in self.tree() for param in unit.params)

    # Gradients

    def set_sync(self, sync: bool) -> None:
        self.sync = sync
        for bucket in self.handle.own:
            bucket.sync = sync

    def set_after_reduce(self, edit: GradientEdit | None) -> None:
        self.after_reduce = edit
        for bucket in self.handle.own:
            bucket.after_reduce = edit

    # Changes

    def own(self, param: Tensor, name: str) -> ManagedParam:
        managed = ManagedParam(param, self, name)
        self.params.add(managed, param)
        return managed

    @property
    def stale(self) -> bool:
        """Whether the buckets must be made again."""
        return self.params.stale

    def request_setup(self) -> None:
        for unit in (self, *self.ancestors()):
            unit.needs_setup = True

    def parameter_changed(self, managed: ManagedParam) -> None:
        self.weights, self.reused = [], Reused()
        self.params.renew(managed)
        self.request_setup()

    def catch_gradients_anew(self) -> None:
        """The parameters have been to the host and back, for which autograd has dropped their nodes."""
        for managed, param in self.params.items():
            self.params.add(managed, param)
            if managed.bucket and (accumulators := managed.bucket.accumulators()):
                accumulators[managed.index] = managed.catch_gradients()

    def check_plain_parameters(self) -> bool:
        """Catch up with casts and moves, which a plain parameter does not report. True if there was one."""
        if not self.params.have_moved():
            return False
        changed = [managed for managed, _ in self.params.items() if self.params.has_changed(managed)]
        for managed in changed:
            self.parameter_changed(managed)
        self.params.note_addresses()
        return bool(changed)

    def note_written_replicas(self) -> None:
        """For plain parameters: have the ranks compare those that the program has written to."""
        if self.settings.local_from is None and self.runtime.comm.size > 1 and not self.runtime.comm.lockstep:
            edits = self.runtime.edits
            edits.written_replicas |= self.params.take_written() - edits.suspect_replicas

    def run_checks(self, *, apart_from: object = None) -> None:
        for check in list(self.checks):
            if check is not apart_from:
                check(self)
                self.checks.pop(check, None)
        if self.needs_setup:
            self.root().prepare()

    def prepare(self, *, rescan: bool = True) -> None:
        """Set up what has changed in this unit's tree. All ranks must do so together."""
        for unit in self.tree():
            if unit.sleep:
                unit.sleep("run, be summoned or be set up")
        self._callbacks.prepare(self, rescan)

    def prepare_for_state(self) -> None:
        """As `prepare`, to save or load. A model that has only been moved to the host is left there."""
        units = self.tree()
        if any(unit.sleep for unit in units):
            return
        is_parked = any(managed.is_parked for unit in units for managed, _ in unit.params.items())
        if not is_parked or any(unit.uninitialized.seed for unit in units):
            self.prepare()

    def materialize(self, wanted: ManagedParam | None = None) -> None:
        """Give values to what is still on the meta device in this unit's tree."""
        self._callbacks.materialize(self, wanted)
