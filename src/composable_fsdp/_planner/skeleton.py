"""A copy of the model on the meta device, divided into units as `fully_shard` would divide it."""

import copy
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from .._api.policy import Policy, choose
from .._errors import ShardingError
from .._runtime.build import survey_tree
from .._runtime.scope import Claims, Scope, Spot, unit_around
from .._runtime.survey import assign_owners
from .._tree import leaves
from .meter import blank_like
from .values import Values


@dataclass(eq=False)
class Bone:
    """Stands where the runtime has a `Unit`."""

    module: weakref.ref[nn.Module]
    name: str = ""
    scope: Scope = field(default_factory=Scope)
    own: list[Spot] = field(default_factory=list)
    """The first spot of each parameter that this unit stores."""
    params: dict[int, Spot] = field(default_factory=dict)
    """The first spot of each parameter that it uses, by the parameter's identity."""
    parent: "Bone | None" = None

    def ancestors(self) -> Iterator["Bone"]:
        bone = self
        while bone.parent:
            yield (bone := bone.parent)

    def children(self) -> list["Bone"]:
        return [cast(Bone, child) for _, child in self.scope.children]


class Skeleton:
    """`bones` lists the units children first, so the root is the last."""

    def __init__(self, model: nn.Module, policy: Policy, recompute: Policy) -> None:
        _check(model)
        # Policies see the user's own modules, since they may tell them by identity.
        chosen = choose(model, policy)
        blocks = chosen or choose(model, "auto")
        recomputed = blocks if isinstance(recompute, bool | None) else choose(model, recompute) or [model]
        self.values, memo = Values(), dict[int, Any]()
        self.model = self._copy(model, memo).train()
        self.recomputed: list[nn.Module] = [memo[id(module)] for module in recomputed or [model]]
        """What `checkpoint_module` gets in a plan with recomputation."""
        modules = [self.model, *(memo[id(module)] for module in chosen)]
        units: dict[int, Any] = {id(module): Bone(weakref.ref(module)) for module in modules}
        surveys = survey_tree(units[id(self.model)], Claims(units))
        assign_owners(surveys)
        self.bones = [cast(Bone, survey.unit) for survey in surveys]
        for bone, survey in zip(self.bones, surveys, strict=True):
            bone.name, bone.scope, bone.own = survey.path or type(model).__name__, survey.scope, survey.own
            for spot in survey.scope.parameters:
                bone.params.setdefault(id(spot.tensor), spot)
            for child in bone.children():
                child.parent = bone
        self.buffer_bytes = sum(buffer.nbytes for buffer in self.model.buffers())

    def _copy(self, model: nn.Module, memo: dict[int, Any]) -> nn.Module:
        """Tensors are entered in `memo` first, so that no weight is copied or read."""
        for param in model.parameters():
            memo[id(param)] = nn.Parameter(blank_like(param), param.requires_grad)
        for module in model.modules():
            plain = [value for key, value in vars(module).items() if value is not None and key[0] != "_"]
            private = [value for value in vars(module).values() if isinstance(value, Tensor)]
            for tensor in (*module.buffers(recurse=False), *private, *leaves(plain)):
                if isinstance(tensor, Tensor) and id(tensor) not in memo:
                    memo[id(tensor)] = self.values.stand_in(tensor)
        try:
            twin = copy.deepcopy(model, memo)
        except Exception as error:
            raise ShardingError(f"The planner works on a copy, and deepcopy failed: {error}") from error
        for module in twin.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False  # the runtime makes such a gradient dense
        return twin


def _check(model: nn.Module) -> None:
    if any(map(unit_around, model.modules())):
        raise ShardingError("It is already sharded or replicated. Plan before sharding.")
    if next(model.parameters(), None) is None:
        raise ShardingError("It has no parameters.")
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ShardingError(f"{name} is lazy and has no shape yet. Run one forward before planning.")
        if type(param) is not nn.Parameter or param.is_quantized or param.layout != torch.strided:
            raise ShardingError(f"{name} is not a plain dense parameter, so it can't be sharded.")
