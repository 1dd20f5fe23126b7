"""Views of sharded tensors. They hold no values, and so cost nothing until they are read or written."""

import copy
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from .._errors import ShardingError
from .._torch.tensors import Operator, make_wrapper
from .history import History, digest_of
from .sharded import ShardedTensor

Step = Callable[[Tensor], Tensor]


def replay(steps: tuple[Step, ...], full: Tensor) -> Tensor:
    for step in steps:
        full = step(full)
    return full


class ShardedView(ShardedTensor):
    """`source`, seen through some view operations."""

    source: ShardedTensor
    steps: tuple[Step, ...]
    meta: Tensor

    @staticmethod
    def of(source: ShardedTensor, steps: tuple[Step, ...], meta: Tensor) -> "ShardedView":
        view: ShardedView = make_wrapper(
            ShardedView,
            meta.shape,
            strides=meta.stride(),
            storage_offset=meta.storage_offset(),
            dtype=meta.dtype,
            device=source._native_device(),
        )
        view.source, view.steps, view.meta, view._sharding = source, steps, meta, source._sharding
        return view

    def replay(self, full: Tensor) -> Tensor:
        return replay(self.steps, full)

    @property
    def _local(self) -> Tensor:  # type: ignore[override]
        raise ShardingError(
            f"A view of {self._sharding.name} has no local shard. "
            "Take the view of .to_local() or .full_tensor()." + self._hint_for_optimizers()
        )

    def _gather(self, doing: str, *, in_step: bool = True) -> Tensor:
        return self.replay(self.source._gather(doing, in_step=in_step)).clone()

    def _history_of_copy(self) -> History:
        history = self.source._history_of_copy()
        where = digest_of([tuple(self.shape), self.stride(), self.storage_offset(), self.dtype])
        return history._replace(digest=hash((history.digest, where)))

    def _catch_gradients(self) -> None:
        self.source._catch_gradients()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.source.untyped_storage()

    def _alias(self) -> ShardedTensor:
        return ShardedView.of(self.source.data, self.steps, self.meta)  # type: ignore[arg-type]

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"ShardedView(shape={tuple(self.shape)}, dtype={self.dtype}, of {self._sharding.name})"

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedTensor:
        return ShardedView.of(copy.deepcopy(self.source, memo), self.steps, self.meta)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.full_tensor().detach().__reduce_ex__(protocol)


def source_of(tensor: ShardedTensor) -> ShardedTensor:
    return tensor.source if isinstance(tensor, ShardedView) else tensor


def view(func: Operator, args: Any, kwargs: Any) -> Any:
    tensor, *rest = args
    with torch.inference_mode(tensor.is_inference()):
        if isinstance(tensor, ShardedView):
            source, steps, meta = tensor.source, tensor.steps, tensor.meta
        elif func is _DETACH or (func is _ALIAS and tensor._native_device() == tensor._local.device):
            return tensor._alias()
        else:
            source, steps, meta = tensor, (), torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

        def step(full: Tensor) -> Any:
            return func(full, *rest, **kwargs)

        result = step(meta)
        if isinstance(result, Tensor):
            return ShardedView.of(source, (*steps, step), result)
        return [
            ShardedView.of(source, (*steps, step, itemgetter(index)), piece)
            for index, piece in enumerate(result)
        ]


_DETACH, _ALIAS = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)
