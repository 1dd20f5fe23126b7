"""A strategy for Lightning's `Trainer`."""

import contextlib
import io
import os
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .._api import arguments
from .._api.sharding import fully_shard
from .._checkpoint import full_state_dict, load_checkpoint, save_checkpoint
from .._errors import CheckpointError
from .._runtime.units.lookup import unit_around
from .._tensor.sharded import ShardedTensor
from ._support import check_ranks, gathered, require, shard_options

require("lightning")

from lightning.fabric.strategies.fsdp import _move_torchmetrics_to_device  # noqa: E402
from lightning.fabric.utilities.device_dtype_mixin import _update_properties  # noqa: E402
from lightning.pytorch import LightningModule, Trainer  # noqa: E402
from lightning.pytorch.strategies import DDPStrategy  # noqa: E402
from lightning.pytorch.trainer.states import TrainerFn  # noqa: E402

__all__ = ["ShardedStrategy"]

_PathLike = str | os.PathLike[str]
_FOLDER = "composable_fsdp_folder"
"""The key, in a checkpoint that is being restored, of the folder that has its tensors."""


class ShardedStrategy(DDPStrategy):
    """Shards the `LightningModule`. From `DDPStrategy` it takes only the launch and the collectives.

    Args:
        single_file: Gather each checkpoint on the first rank, into a file that `load_from_checkpoint`
            reads. Otherwise it is a folder, to which each rank writes its shards.
        process_group_backend: As for `DDPStrategy`.
        timeout: As for `DDPStrategy`.
        options: Keywords of `fully_shard`. The defaults are `policy="auto"`, Lightning's device, and the
            first rank's weights. Submodules that `configure_model` sharded keep their own settings.
    """

    strategy_name = "composable_fsdp"

    def __init__(
        self,
        *,
        single_file: bool = False,
        process_group_backend: str | None = None,
        timeout: timedelta = dist.constants.default_pg_timeout,
        **options: Any,
    ) -> None:
        super().__init__(process_group_backend=process_group_backend, timeout=timeout)
        self._single_file, self._options = arguments.flag("single_file", single_file), shard_options(options)

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        """Never on the accelerator, which the whole model may not fit."""
        device = torch.device("meta") if empty_init else contextlib.nullcontext()
        with device, self.precision_plugin.tensor_init_context():
            yield

    def setup(self, trainer: Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self.model_to_device()
        if trainer.state.fn == TrainerFn.FITTING:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def model_to_device(self) -> None:
        module = self._module
        if not unit_around(module):
            if self._layer_sync:
                self._layer_sync.apply(module)
            self.precision_plugin.convert_module(module)
            has_values = not any(param.is_meta for param in module.parameters())
            defaults: dict[str, Any] = {"device_id": self.root_device, "sync_module_states": has_values}
            fully_shard(module, **defaults | self._options)
        check_ranks(
            module, self.world_size, "Shard in configure_model, once Lightning has started the ranks."
        )
        _move_torchmetrics_to_device(module, self.root_device)
        _update_properties(module, device=self.root_device)

    def teardown(self) -> None:
        """The model stays sharded and where it is, ready for the Trainer's next call."""
        assert self.cluster_environment is not None and self.accelerator is not None
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()

    # Saving

    def lightning_module_state_dict(self) -> dict[str, Any]:
        return full_state_dict(self._module) if self._single_file else {}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if not self._single_file:
            return {}
        saved: dict[str, Any] = super().optimizer_state(optimizer)
        for index, state in saved["state"].items():
            shards = {key: value for key, value in state.items() if isinstance(value, ShardedTensor)}
            saved["state"][index] = state | gathered(shards, keep=self.is_global_zero)
        return saved

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: _PathLike, storage_options: Any = None
    ) -> None:
        if self._single_file:
            return super().save_checkpoint(checkpoint, os.fspath(filepath), storage_options)
        if storage_options is not None or "://" in os.fspath(filepath):
            raise CheckpointError(
                "A sharded checkpoint is a local folder. For a URL or storage_options, pass single_file=True."
            )
        # Hyperparameters and callbacks may hold any object, so they are pickled as Lightning would.
        pickled = io.BytesIO()
        torch.save(checkpoint, pickled)
        save_checkpoint(
            self.broadcast(os.fspath(filepath)),
            self._module,
            self._named_optimizers() if checkpoint.get("optimizer_states") else None,
            extra={"lightning": torch.frombuffer(pickled.getbuffer(), dtype=torch.uint8)},
        )

    def _named_optimizers(self) -> dict[str, Optimizer]:
        return {str(index): optimizer for index, optimizer in enumerate(self.optimizers)}

    # Loading

    def load_checkpoint(self, checkpoint_path: _PathLike, weights_only: bool | None = None) -> dict[str, Any]:
        path = self.broadcast(os.fspath(checkpoint_path))
        if not os.path.isdir(path):
            return super().load_checkpoint(path, weights_only)
        extra = load_checkpoint(path, nn.Module(), strict=False, restore_rng=False).extra
        if not isinstance(extra, dict) or "lightning" not in extra:
            raise CheckpointError(f"{path} was not saved by Lightning. Read it with load_checkpoint.")
        pickled = io.BytesIO(extra["lightning"].numpy())
        return {**torch.load(pickled, map_location="cpu", weights_only=weights_only), _FOLDER: path}

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self.model_to_device()
        if _FOLDER not in checkpoint:
            super().load_model_state_dict(checkpoint, strict)
        else:
            # A fit reads them again with the optimizers' state, but hooks such as on_fit_start come first.
            load_checkpoint(checkpoint[_FOLDER], self._module, strict=strict, restore_rng=False)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if _FOLDER in checkpoint:
            optimizers, strict = self._named_optimizers(), self._module.strict_loading
            load_checkpoint(checkpoint[_FOLDER], self._module, optimizers, strict=strict, restore_rng=False)
        else:
            for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
                optimizer.load_state_dict(state)
