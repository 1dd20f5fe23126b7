"""Finds the tensors that a trainer has."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from .._api.training import units_of
from .._checkpoint.optimizer import Optimizers, by_name, layers_of
from .._runtime.buckets.bucket import stored_gradient
from .._transport.storage import Shards
from .bundles import tensors_of


class Inventory:
    """It looks anew each time, and holds no tensor."""

    def __init__(self, model: nn.Module, optimizer: Optimizers) -> None:
        self.model, self._units = model, units_of(model, "offloaded")
        self.optimizers = [layer for each in by_name(optimizer).values() for layer in layers_of(each)]

    def of_model(self) -> Iterator[tuple[str, Tensor]]:
        """Parameters, gradients and buffers."""
        for name, param in self.model.named_parameters():
            yield name, param
            if param.is_leaf and (grad := stored_gradient(param)) is not None:
                yield f"{name}.grad", grad
        yield from self.model.named_buffers()

    def named(self) -> Iterator[tuple[str, Any]]:
        """Tensors and containers of them, each with a name for messages."""
        yield from self.of_model()
        for path, module in self.model.named_modules():
            for key, value in vars(module).items():
                if type(value) is Tensor and not value.requires_grad:  # such as a table that is cached
                    yield f"{path}.{key}".lstrip("."), value
        for unit in self._units:
            for bucket in unit.handle.own:
                yield bucket.names[0], _views_of(bucket.shards)
        for optimizer in self.optimizers:
            options = [{**group, "params": None} for group in optimizer.param_groups]
            yield f"the state of {type(optimizer).__name__}", [optimizer.state, options]

    def tensors(self) -> list[Tensor]:
        return [tensor for _, tree in self.named() for tensor in tensors_of(tree)]


def _views_of(shards: Shards) -> list[Any]:
    """The tensors that a bucket has made on its shard so far."""
    visible = vars(shards.visible).get("tensors") if shards.visible else None
    return [shards.flat, shards.local_shards, vars(shards).get("runs"), visible]
