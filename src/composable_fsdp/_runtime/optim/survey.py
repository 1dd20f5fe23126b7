"""What the hooks on a step need to know of an optimizer. It is found out once, and not in each step."""

import operator
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, optim
from torch.optim import Optimizer

from ..._quantized import local_step
from ..._quantized.low_bit import Library, library_of
from ..._tensor.parameter import ShardedParameter
from ..._tensor.sharded import ShardedTensor, wrap
from ..._tensor.writes import local_shard_of
from ..._tree import leaves
from ..runtime import Runtime
from ..units.lookup import unit_of
from ..units.param import ManagedParam, managed_of
from .replicas import Replicas

ELEMENTWISE = frozenset(
    {
        *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
        *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
    }
)
"""The optimizers that can step plain local shards. Their subclasses may do anything, so they don't count."""
COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
"""The entries of their state that are one number."""
_MOMENTS = frozenset(
    {
        *("acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq"),
        *("momentum_buffer", "prev", "square_avg", "step_size", "sum"),
    }
)
MOMENT_NUMBERS = {name: number for number, name in enumerate(sorted(_MOMENTS), start=2)}
"""Tells one parameter's moments apart in a digest. Any other entry of its state counts as 1."""


def moments_of(optimizer: Optimizer) -> frozenset[str]:
    """The entries of its state that are known to be shaped like their parameter, even if that is a scalar."""
    return _MOMENTS if type(optimizer) in ELEMENTWISE else frozenset()


@dataclass
class Survey:
    """What has been found out about one optimizer, until its groups or its state are replaced."""

    key: tuple[object, ...]
    groups: list[dict[str, Any]]
    """Loading a state dict replaces this list."""
    managed_params: dict[Runtime, list[ManagedParam]]
    library: Library | None
    replicas: Replicas | None = None
    has_sharded: bool = False
    takes_parts: bool = False
    has_stepped: bool = False
    is_in_hook: bool = False
    """Whether its running step was called by a hook of another."""
    last_step: int = 0
    """The runtime's clock after its last step. Loading a state dict makes it 0 again."""
    stepped_at: int = 0
    """The same clock, which a load leaves alone. Ranks that differ in it step different optimizers."""
    strays: set[int] = field(default_factory=set)
    """The identities of parameters that no unit manages, until the next step has looked for them."""
    common: dict[Runtime, dict[int, ManagedParam]] = field(default_factory=dict)
    """The parameters that are the same on all ranks, by their identity."""
    settled: set[int] = field(default_factory=set)
    """The identities of the parameters whose state is not to be sharded again."""
    counters: defaultdict[tuple[Runtime, str], dict[int, Tensor]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    """The step counts and the like that the running step has used, by name and by their parameter's key."""
    members: list[ManagedParam | None] = field(default_factory=list)
    managed_count: int = field(default_factory=lambda: ManagedParam.count)
    attachments: int = 0
    """`ManagedParam.attachments` when the state was last made to follow its parameters' cuts."""

    def is_outdated(self) -> bool:
        """Whether a set-up has changed which of this optimizer's parameters are managed.

        Setting up or planning another model, perhaps on this rank alone, must change nothing here.
        """
        self.managed_count = ManagedParam.count
        return self.members != _members(self.groups)


def _members(groups: list[dict[str, Any]]) -> list[ManagedParam | None]:
    return [managed_of(param) for group in groups for param in group["params"]]


def survey(optimizer: Optimizer, key: tuple[object, ...], earlier: Survey | None) -> Survey:
    """This also shards the state that was made before sharding, or loaded."""
    groups = optimizer.param_groups
    known = Survey(key, groups, {}, library_of(optimizer), members=_members(groups))
    if earlier:
        known.stepped_at = earlier.stepped_at
        if earlier.groups is groups and earlier.key[0] == key[0]:  # Nothing has been loaded.
            known.settled, known.last_step = earlier.settled, earlier.last_step
    for group in groups:
        for param in group["params"]:
            if managed := managed_of(param):
                _add(known, optimizer, managed, param)
            else:
                known.strays.add(id(param))
    if known.takes_parts:
        known.takes_parts = not any(isinstance(leaf, Optimizer) for leaf in leaves(vars(optimizer)))
    return known


def _add(known: Survey, optimizer: Optimizer, managed: ManagedParam, param: Tensor) -> None:
    known.managed_params.setdefault(managed.runtime, []).append(managed)
    if not managed.bucket or managed.bucket.local_from is None:
        known.common.setdefault(managed.runtime, {})[id(param)] = managed
    known.takes_parts |= bool((unit := unit_of(managed)) and unit.settings.offload_optimizer)
    if not isinstance(param, ShardedParameter):
        known.replicas = known.replicas or Replicas()
        known.replicas.add(managed, param)
        return
    known.has_sharded = True
    if id(param) not in known.settled and not local_step.steps_on_local_shard(optimizer, param):
        known.settled.add(id(param))
        _shard_state(optimizer.state.get(param, {}), param, moments_of(optimizer))


def _shard_state(state: dict[str, Any], param: ShardedParameter, moments: frozenset[str]) -> None:
    """Shard the full tensors in state that was made before sharding, or loaded. Saved shards stay.

    Note [State keeps its form]: state that is made later may come from `to_local()`, and on some rank have
    the full parameter's shape by chance. So each parameter's state is looked at only once.
    """
    for key, value in state.items():
        full = (
            isinstance(value, Tensor) and not isinstance(value, ShardedTensor) and value.shape == param.shape
        )
        may_count_steps = not param.ndim and type(value) is Tensor and key not in moments
        if full and not may_count_steps:
            state[key] = wrap(
                local_shard_of(value, param._sharding).to(param.device, copy=True), param._sharding
            )


def recut_state(optimizer: Optimizer, known: Survey) -> None:
    """Collective if a set-up has cut a flattened parameter anew. Each step would else gather its state."""
    known.attachments = ManagedParam.attachments
    for managed in sorted(filter(None, known.members), key=operator.attrgetter("key")):
        if not isinstance(param := managed.param(), ShardedParameter):
            continue
        state, sharding = optimizer.state.get(param, {}), param._sharding
        for key, value in state.items():
            is_like_it = type(value) is ShardedTensor and value.shape == param.shape
            if is_like_it and value._sharding.cut != sharding.cut:
                state[key] = wrap(local_shard_of(value, sharding).to(value.device, copy=True), sharding)
