"""What the optimizers of bitsandbytes and torchao keep as state: moments that are quantized in blocks.

Each library does its own quantizing. Whether a moment is quantized is decided by the size of the full
parameter, as in one process, and not by that of a local shard.
"""

import copy
import math
import sys
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._errors import ShardingError
from .._layout import Shape
from .._tensor.sharded import ShardedTensor

State = dict[str, Any]

LEAST_QUANTIZED = 4096
"""A parameter with fewer elements keeps state in full precision. In bitsandbytes this is only the default."""


class StateForm(NamedTuple):
    """For the planner: how many moments there are, their bits, and the elements that share one scale."""

    moments: int
    bits: int
    block: int


class Library(Protocol):
    def form(self, optimizer: Any) -> StateForm: ...

    def is_elementwise(self, optimizer: Any, param: Tensor) -> bool:
        """Whether a local shard of `param` can be stepped without the rest."""

    def adapt(self, shadow: Any, optimizer: Any) -> None:
        """Let `shadow`, a shallow copy of `optimizer`, be given other groups and state."""

    def introduce(self, shadow: Any, group: dict[str, Any], param: ShardedTensor, part: Tensor) -> None:
        """Have `shadow` treat the local shard `part` as it would treat `param`."""

    def shape_of(self, state: State) -> Shape:
        """The shape of the tensor that `state` was made for."""

    def moments(self, state: State) -> dict[str, Tensor]:
        """The moments as plain floats, each a stack of one or more flat rows."""

    def with_moments(
        self, optimizer: Any, like: State, moments: dict[str, Tensor], param: Tensor, shape: Shape
    ) -> State:
        """The state for a tensor of `shape`, which is `param` or a local shard of it.

        Its counters are those of `like`.
        """


class _BitsAndBytes:
    _BLOCK = 256

    def form(self, optimizer: Any) -> StateForm:
        has_two = any(kind.__name__ == "Optimizer2State" for kind in type(optimizer).__mro__)
        moments = 1 + has_two + (optimizer.optimizer_name == "ademamix")
        return StateForm(moments, optimizer.args.optim_bits, self._BLOCK)

    def _option(self, optimizer: Any, param: Tensor, name: str) -> Any:
        return optimizer.mng.pid2config.get(id(param), {}).get(name, getattr(optimizer.args, name))

    def _is_quantized(self, optimizer: Any, param: Tensor) -> bool:
        is_large = param.numel() >= self._option(optimizer, param, "min_8bit_size")
        return bool(is_large and self._option(optimizer, param, "optim_bits") == 8)

    def is_elementwise(self, optimizer: Any, param: Tensor) -> bool:
        """LAMB and LARS take norms of the parameters that have 32-bit state."""
        return not self._option(optimizer, param, "max_unorm") or self._is_quantized(optimizer, param)

    def adapt(self, shadow: Any, optimizer: Any) -> None:
        if not optimizer.initialized:
            optimizer.check_overrides()
            optimizer.initialized = shadow.initialized = True
        shadow.mng = copy.copy(optimizer.mng)
        shadow.mng.pid2config = dict(optimizer.mng.pid2config)

    def introduce(self, shadow: Any, group: dict[str, Any], param: ShardedTensor, part: Tensor) -> None:
        least = 0 if param.numel() >= self._option(shadow, param, "min_8bit_size") else math.inf
        shadow.mng.pid2config[id(part)] = {**shadow.mng.pid2config.get(id(param), {}), "min_8bit_size": least}

    def shape_of(self, state: State) -> Shape:
        state = self._unwrapped(state)
        return tuple(state["state2" if "state2" in state else "state1"].shape)  # AdEMAMix stacks the first.

    def moments(self, state: State) -> dict[str, Tensor]:
        from bitsandbytes.functional import dequantize_blockwise

        state, found = self._unwrapped(state), {}
        numel = math.prod(self.shape_of(state))
        for number in (number for number in "12" if f"state{number}" in state):
            rows = state[f"state{number}"].reshape(-1, numel)
            if rows.dtype == torch.uint8:
                options = {"code": state[f"qmap{number}"], "blocksize": self._BLOCK}
                pairs = zip(rows, state[f"absmax{number}"].view(len(rows), -1), strict=True)
                rows = torch.stack([dequantize_blockwise(row, absmax=top, **options) for row, top in pairs])
            found[number] = rows
        return found

    def with_moments(
        self, optimizer: Any, like: State, moments: dict[str, Tensor], param: Tensor, shape: Shape
    ) -> State:
        from bitsandbytes.functional import quantize_blockwise

        state = self._unwrapped(like)
        for number, rows in moments.items():
            if (code := state.get(f"qmap{number}")) is not None:
                pairs = [quantize_blockwise(row, code=code, blocksize=self._BLOCK) for row in rows]
                rows = torch.stack([codes for codes, _ in pairs])
                state[f"absmax{number}"] = torch.stack([scales.absmax for _, scales in pairs]).squeeze(0)
            state[f"state{number}"] = rows.view(shape if len(rows) == 1 else (len(rows), *shape))
        return state

    def _unwrapped(self, state: State) -> State:
        """bitsandbytes' state dicts hold the tensors one level further down."""
        state = dict(state)
        return {**state.pop("__bnb_optimizer_quant_state__", {}), **state}


class _TorchAo:
    _MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"

    def form(self, optimizer: Any) -> StateForm:
        meta = torch.empty(optimizer.block_size, device="meta")
        codes = optimizer._subclass_zeros(meta, True, optimizer.block_size)
        bits = 8 * getattr(codes, "codes", codes).nbytes // meta.numel()
        return StateForm(2 + bool(optimizer.defaults["amsgrad"]), bits, optimizer.block_size)

    def is_elementwise(self, optimizer: Any, param: Tensor) -> bool:
        return True

    def adapt(self, shadow: Any, optimizer: Any) -> None:
        pass

    def _zeros(self, optimizer: Any, key: str, param: Tensor, part: Tensor) -> Tensor:
        """A new moment. torchao's quantized types need a whole number of blocks, so any other stays plain."""
        block = optimizer.block_size
        if param.numel() < LEAST_QUANTIZED or param.numel() % block or part.numel() % block:
            return torch.zeros_like(part)
        zeros: Tensor = optimizer._subclass_zeros(part, key == "exp_avg", block)
        return zeros

    def introduce(self, shadow: Any, group: dict[str, Any], param: ShardedTensor, part: Tensor) -> None:
        if shadow.bf16_stochastic_round and part.dtype == torch.bfloat16 and param._sharding.has_copies:
            raise ShardingError(
                f"Several ranks store the same part of {param._sharding.name}, and each would round it in "
                "another way. Turn off bf16_stochastic_round, or shard over all ranks."
            )
        if not (state := shadow.state[part]):
            state["step"] = torch.tensor(0.0, device="cpu")
            for key in self._MOMENTS[: 2 + bool(group["amsgrad"])]:
                state[key] = self._zeros(shadow, key, param, part)

    def shape_of(self, state: State) -> Shape:
        return tuple(state["exp_avg"].shape)

    def moments(self, state: State) -> dict[str, Tensor]:
        found = {key: state[key] for key in self._MOMENTS if key in state}
        return {
            key: (value if type(value) is Tensor else value.dequantize()).float().reshape(1, -1)
            for key, value in found.items()
        }

    def with_moments(
        self, optimizer: Any, like: State, moments: dict[str, Tensor], param: Tensor, shape: Shape
    ) -> State:
        state = dict(like)
        for key, rows in moments.items():
            values = rows.view(shape)
            state[key] = self._zeros(optimizer, key, param, values.to(param.dtype)).copy_(values)
        return state


_LIBRARIES: dict[tuple[str, str], Library] = {
    ("bitsandbytes.optim.optimizer", "Optimizer8bit"): _BitsAndBytes(),
    ("torchao.optim.adam", "_AdamBase"): _TorchAo(),
}


def library_of(optimizer: Optimizer) -> Library | None:
    """None for any other optimizer, and for a subclass with a step of its own, which may need matrices."""
    for (module, name), library in _LIBRARIES.items():
        if module in sys.modules and isinstance(optimizer, getattr(sys.modules[module], name)):
            methods = (getattr(type(optimizer), key, type(optimizer).step) for key in ("step", "update_step"))
            if all(method.__module__.startswith(module.partition(".")[0]) for method in methods):
                return library
    return None
