"""A copy of the model on the meta device, sharded for one rank."""

import copy
import dataclasses
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._api.policy import Policy, choose, large_layers
from .._errors import ShardingError
from .._runtime.runtime import Runtime
from .._runtime.setup import build
from .._runtime.setup.scope import Claims
from .._runtime.units.lending import lending
from .._runtime.units.lookup import unit_around
from .._runtime.units.state import _FSDPState
from .._runtime.units.unit import Unit
from .._torch.dtensor import is_dtensor
from .._torch.modules import parameters_of, submodules_of
from .adapters import adapt
from .job import Job
from .ledger import Ledger
from .meter import meta_like
from .parallel import shrink
from .values import Values
from .wire import DryCommContext, Sent


class Skeleton:
    """Owns the copy, and numbers its modules and parameters so that a replay model can mirror them."""

    def __init__(self, model: nn.Module, policy: Policy, recompute: Policy, job: Job) -> None:
        _check(model)
        # Policies see the user's own modules, since they may tell them by identity.
        chosen = choose(model, policy)
        blocks = chosen or choose(model, "auto")
        recomputed = blocks if isinstance(recompute, bool | None) else choose(model, recompute) or [model]
        self.values, memo = Values(), dict[int, Any]()
        self.model = self._copy(model, memo).train()
        self.numel = sum(param.numel() for param in self.model.parameters())
        self.notes = shrink(self.model, job.tensor_parallel) if job.tensor_parallel > 1 else []
        if job.lora_rank or job.quantize:
            self.notes += adapt(self.model, job.lora_rank, job.quantize)
        self.recomputed: list[nn.Module] = [memo[id(module)] for module in recomputed or [model]]
        """What `checkpoint_module` gets in a plan with recomputation."""
        self.buffer_bytes = sum(buffer.nbytes for buffer in self.model.buffers())
        self.modules, self.params = list(self.model.modules()), list(self.model.parameters())
        self._numbers = {id(each): at for kind in (self.modules, self.params) for at, each in enumerate(kind)}
        self.outline = [
            (self._numbered(submodules_of(module)), self._numbered(parameters_of(module)))
            for module in self.modules
        ]
        """For each module, its children and its parameters."""
        self._lent = [self.number_of(memo[id(layer)]) for layer in large_layers(model, policy, chosen)]
        self._units = [0, *(self.number_of(memo[id(module)]) for module in chosen), *self._lent]
        alone = dataclasses.replace(
            job,
            world_size=1,
            tensor_parallel=1,
            shard_group_size=None,
            offload=False,
            offload_optimizer=False,
            cache=0,
            budget=None,
        )
        self.root = self.shard(self.modules, alone, DryCommContext(alone, Ledger(), Sent()))

    def number_of(self, module_or_parameter: object) -> int:
        return self._numbers[id(module_or_parameter)]

    def _numbered(self, entries: dict[str, Any]) -> dict[str, int]:
        return {name: self.number_of(entry) for name, entry in entries.items() if entry is not None}

    def shard(self, modules: Sequence[nn.Module], job: Job, comm: DryCommContext) -> Unit:
        """What `fully_shard` does, for this skeleton's modules or a replay model's. Returns the root unit."""
        state = _FSDPState(job.settings(), Runtime(comm), build.CALLBACKS)
        units = {id(modules[at]): state._new_unit(modules[at]) for at in dict.fromkeys(self._units)}
        with lending(modules[at] for at in self._lent):
            build.install([root := units[id(modules[0])]], Claims(units))
        return root

    def _copy(self, model: nn.Module, memo: dict[int, Any]) -> nn.Module:
        """Tensors are entered in `memo` first, so that no weight is copied or read."""
        for param in model.parameters():
            memo[id(param)] = nn.Parameter(meta_like(param), param.requires_grad)
        for module in model.modules():
            plain = [value for key, value in vars(module).items() if value is not None and key[0] != "_"]
            private = [value for value in vars(module).values() if isinstance(value, Tensor)]
            for tensor in (*module.buffers(recurse=False), *private, *_tensors_in(plain)):
                if id(tensor) not in memo:
                    memo[id(tensor)] = self.values.to_meta(tensor)
        try:
            duplicate = copy.deepcopy(model, memo)
        except Exception as error:
            raise ShardingError(f"The planner works on a copy, and deepcopy failed: {error}") from error
        for module in duplicate.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False  # the runtime makes such a gradient dense
        return duplicate


def _tensors_in(value: Any) -> Iterator[Tensor]:
    """Reads what a dataclass stores, since an attribute may raise, as a config's per-layer ones do."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
    elif isinstance(value, MutableMapping):
        yield from _tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        stored = getattr(value, "__dict__", None)
        for field in dataclasses.fields(value):
            yield from _tensors_in(stored.get(field.name) if stored else getattr(value, field.name, None))


def _check(model: nn.Module) -> None:
    if any(map(unit_around, model.modules())):
        raise ShardingError("It is already sharded or replicated. Plan before sharding.")
    if next(model.parameters(), None) is None:
        raise ShardingError("It has no parameters.")
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ShardingError(f"{name} is lazy and has no shape yet. Run one forward before planning.")
        if is_dtensor(param):
            raise ShardingError(f"{name} is a DTensor. Plan the plain model, with tensor_parallel.")
        if type(param) is not nn.Parameter or param.is_quantized or param.layout != torch.strided:
            raise ShardingError(
                f"{name} is not a plain dense parameter. Plan the plain model, with quantize."
            )
