"""The option classes that users pass to `fully_shard` and `replicate`."""

import enum
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ._errors import ShardingError


class ShardingStrategy(enum.Enum):
    """How much of a unit each rank keeps."""

    FULL_SHARD = enum.auto()
    """ZeRO-3: gather for forward, free, and gather again for backward."""
    SHARD_GRAD_OP = enum.auto()
    """ZeRO-2: stay gathered from forward to backward."""
    NO_SHARD = enum.auto()
    """Keep full parameters on every rank, and only average gradients."""


def _require(option: object, field: str, valid: bool, expected: str) -> None:
    if not valid:
        value = getattr(option, field)
        raise ShardingError(f"{type(option).__name__}.{field} must be {expected}, not {value!r}.")


@dataclass(frozen=True)
class MixedPrecision:
    """The dtypes in which a unit computes and reduces. Stored weights keep theirs.

    Attributes:
        param_dtype: Floating-point parameters are gathered and used in this dtype, except a float32
            BatchNorm's.
        reduce_dtype: Gradients are averaged in this dtype. It follows `param_dtype` unless given.
        buffer_dtype: Floating-point buffers are cast to this dtype during forward. BatchNorm's have
            the dtype of its parameters.
        output_dtype: Floating-point outputs are cast to this dtype.
        keep_low_precision_grads: Leave `.grad` in `param_dtype`.
        cast_forward_inputs: Cast inputs where the precision changes (`None`), at every unit, or never.
    """

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    buffer_dtype: torch.dtype | None = None
    output_dtype: torch.dtype | None = None
    keep_low_precision_grads: bool = False
    cast_forward_inputs: bool | None = None

    def __post_init__(self) -> None:
        for field in ("param_dtype", "reduce_dtype", "buffer_dtype", "output_dtype"):
            dtype = getattr(self, field)
            valid = dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)
            _require(self, field, valid, "a floating-point torch.dtype or None")
        keep, cast = self.keep_low_precision_grads, self.cast_forward_inputs
        _require(self, "keep_low_precision_grads", isinstance(keep, bool), "True or False")
        _require(self, "cast_forward_inputs", isinstance(cast, bool | None), "True, False or None")
        if keep and self.param_dtype is None:
            raise ShardingError("keep_low_precision_grads=True needs a param_dtype to keep gradients in.")


class ReducedAsStored(MixedPrecision):
    """torch's `MixedPrecisionPolicy` since 2.15: with no `reduce_dtype`, the stored dtype takes its place."""


@dataclass(frozen=True)
class CPUOffload:
    """What to keep in host memory.

    Attributes:
        offload_params: Shards, their gradients and so the optimizer's state. The optimizer runs on the host.
        offload_optimizer: Without `offload_params`, only the optimizer's state. It passes through the device
            for its step, a part at a time.
    """

    offload_params: bool = True
    offload_optimizer: bool = False

    def __post_init__(self) -> None:
        for field in ("offload_params", "offload_optimizer"):
            _require(self, field, isinstance(getattr(self, field), bool), "True or False")


@dataclass(frozen=True)
class PostLocalSGD:
    """Average gradients over all ranks for `start_step` steps, and from then on more locally.

    Attributes:
        start_step: How many backward passes are averaged over all ranks.
        subgroup: The ranks that average afterwards. `None` means those on this host.
        gradient_allreduce: `False` stops averaging altogether at `start_step`.
    """

    start_step: int
    subgroup: dist.ProcessGroup | None = None
    gradient_allreduce: bool = True

    def __post_init__(self) -> None:
        start = self.start_step
        _require(self, "start_step", type(start) is int and start >= 0, "an integer of at least 0")
        valid = self.subgroup is None or isinstance(self.subgroup, dist.ProcessGroup)
        _require(self, "subgroup", valid, "a process group that holds this rank, or None")
        _require(self, "gradient_allreduce", isinstance(self.gradient_allreduce, bool), "True or False")
        if self.subgroup is not None and not self.gradient_allreduce:
            raise ShardingError(
                "PostLocalSGD got a subgroup, which gradient_allreduce=False would never use."
            )
