"""accelerate's `Accelerator`, for models that `fully_shard` or `replicate` has been given."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from .._api.clipping import clip_grad_norm_
from .._api.training import no_sync, units_of
from .._checkpoint import full_state_dict, load_checkpoint, save_checkpoint
from .._checkpoint.group import CheckpointGroup
from .._errors import CheckpointError, ShardingError
from .._runtime.optim.optimizers import params_of
from .._runtime.units.lookup import unit_around
from .._runtime.units.param import managed_of
from ._support import check_ranks, require

require("accelerate")

import accelerate  # noqa: E402

__all__ = ["Accelerator"]

_SHARDED = "sharded"
"""The folder, in each of accelerate's checkpoints, that `save_checkpoint` writes."""
_RIVALS = "FSDP", "DEEPSPEED", "MEGATRON_LM", "XLA"
"""accelerate's distributed types that shard or average by themselves."""


def _is_ours(model: nn.Module) -> bool:
    return bool(units_of(model, "Accelerator"))


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Takes accelerate's arguments. Make it first, then shard the model, then `prepare` it as any other.

    Other models are treated as accelerate treats them. All ranks must call the methods that save.
    """

    _models: list[nn.Module]
    _optimizers: list[Any]

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        kind = self.distributed_type.name
        if kind in _RIVALS and any(isinstance(arg, nn.Module) and _is_ours(arg) for arg in args):
            raise ShardingError(f"The model is sharded already, so accelerate's {kind} can't train it.")
        return super().prepare(*args, **kwargs)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """In evaluation mode accelerate sets up autocast and compilation, but wraps nothing."""
        if not _is_ours(model):
            return super().prepare_model(model, device_placement, evaluation_mode)
        if not unit_around(getattr(model, "_orig_mod", model)):
            raise ShardingError(
                f"Only parts of {type(model).__name__} are sharded, so the rest would not be averaged. Call "
                "fully_shard or replicate on the model itself."
            )
        check_ranks(model, self.num_processes, "Make the Accelerator before you shard the model.")
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        """The state of offloaded parameters stays on the host."""
        is_ours = any(map(managed_of, params_of(optimizer)))
        return super().prepare_optimizer(optimizer, False if is_ours else device_placement)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """`accumulate` comes here. To keep gradients sharded instead, give accelerate `sync_each_batch`."""
        with no_sync(model) if _is_ours(model) else super().no_sync(model):
            yield

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Any:
        params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if not any(map(managed_of, params)):
            return super().clip_grad_norm_(params, max_norm, norm_type)
        self.unscale_gradients()
        wanted = {id(param) for param in params if param.requires_grad}
        for model in self._models:
            if wanted == {id(param) for param in model.parameters() if param.requires_grad}:
                return clip_grad_norm_(model, max_norm, norm_type)
        return nn.utils.clip_grad_norm_(params, max_norm, norm_type)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """Full weights on the first rank, and `{}` on the others, as under accelerate's FSDP."""
        return full_state_dict(model) if _is_ours(model) else super().get_state_dict(model, unwrap)

    def save_model(self, model: nn.Module, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        """The first rank gathers the whole model on its host. If it can't write, all ranks raise."""
        if not _is_ours(model):
            return cast(None, super().save_model(model, save_directory, *args, **kwargs))
        group, full, save = (
            CheckpointGroup(model, "save_model"),
            _Gathered(full_state_dict(model)),
            super().save_model,
        )

        def write() -> None:
            if os.path.isfile(save_directory):
                raise CheckpointError(f"{save_directory} is a file. Give a folder.")
            save(full, save_directory, *args, **kwargs)

        group.from_first(write)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Sharded models and their optimizers go into one checkpoint, which loads at any world size."""
        with self._without_sharded() as (models, optimizers):
            folder = super().save_state(*args, **kwargs)
        if models:
            save_checkpoint(Path(folder, _SHARDED), models, optimizers)
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        with self._without_sharded() as (models, optimizers):

            def load(_: object, folder: str) -> None:
                if models:
                    strict = kwargs.get("strict", True)
                    load_checkpoint(
                        Path(folder, _SHARDED), models, optimizers, strict=strict, restore_rng=False
                    )

            with self.register_load_state_pre_hook(load):
                super().load_state(*args, **kwargs)

    @contextlib.contextmanager
    def _without_sharded(self) -> Iterator[tuple[nn.ModuleList, dict[str, Any]]]:
        """Hides them from accelerate, which would write one rank's shards."""
        models, optimizers = self._models, self._optimizers
        ours = [optimizer for optimizer in optimizers if any(map(managed_of, params_of(optimizer)))]
        sharded = nn.ModuleList(filter(_is_ours, models))
        if ours and not sharded:
            raise CheckpointError("An optimizer's model is sharded, and was not prepared. Prepare it too.")
        self._models = [model for model in models if not _is_ours(model)]
        self._optimizers = [optimizer for optimizer in optimizers if optimizer not in ours]
        try:
            yield sharded, {str(number): optimizer.optimizer for number, optimizer in enumerate(ours)}
        finally:
            self._models, self._optimizers = models, optimizers


class _Gathered(nn.Module):
    """Stands in for a model whose state has been gathered."""

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__()
        self._state = state

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._state
