"""What `torch.save` makes of a sharded tensor: one rank's local shard, and which elements it holds."""

from typing import Any

import torch
from torch import Tensor

from .._errors import ShardingError
from .._torch.tensors import NO_TORCH_FUNCTION, make_wrapper
from .spec import ShardSpec


class SavedPart(Tensor):
    """An unpickled sharded tensor. It can be copied into a tensor whose local shard has the same bounds."""

    local_shard: Tensor
    bounds: tuple[int, ...]
    quantized: dict[str, Any] | None
    """For the bytes of a quantized weight: its `Packing.description`."""

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(
        cls, local_shard: Tensor, shape: tuple[int, ...], bounds: tuple[int, ...], quantized: Any = None
    ) -> "SavedPart":
        saved: SavedPart = make_wrapper(cls, shape, dtype=local_shard.dtype, device=local_shard.device)
        saved.local_shard, saved.bounds, saved.quantized = local_shard, tuple(bounds), quantized
        return saved

    def __init__(self, *state: object) -> None:
        pass

    def shard_for(self, sharding: ShardSpec) -> Tensor:
        rank = sharding.topology.shards.rank
        if self.shape != sharding.shape or self.bounds != sharding.bounds:
            raise ShardingError(
                f"The saved shard of {sharding.name} is not the one that rank {rank} owns. torch.save writes "
                "one rank's shards; use save_checkpoint to load on other ranks or at another world size."
            )
        return self.local_shard.view(sharding.cut.shard_shape(rank))

    def to_local(self) -> Tensor:
        return self.local_shard

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        aten, saved = torch.ops.aten, args[0]
        if func in (aten.detach.default, aten.clone.default, aten._to_copy.default):
            return SavedPart(
                func(saved.local_shard, **kwargs or {}), saved.shape, saved.bounds, saved.quantized
            )
        if len(types) > 1:
            return NotImplemented
        raise ShardingError(
            "This tensor is one rank's part of a sharded tensor, written by torch.save. Load it into the "
            "sharded model on that rank, or save with full_state_dict or save_checkpoint instead."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"SavedPart(shape={tuple(self.shape)}, elements {self.bounds[0]} to {self.bounds[1]})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return SavedPart, (self.local_shard, tuple(self.shape), self.bounds, self.quantized)


# The one thing that importing the package tells torch: a program may load such a file before it shards.
torch.serialization.add_safe_globals([SavedPart])
