"""Hugging Face's `Trainer` on a sharded model."""

import functools
import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, Seq2SeqTrainer, Trainer
from transformers.trainer import SCHEDULER_NAME, TRAINING_ARGS_NAME

from ..._api.clipping import clip_grad_norm_
from ..._api.sharding import fully_shard
from ..._checkpoint import load_checkpoint, save_checkpoint
from ..._checkpoint.foreign import way_in
from ..._checkpoint.group import CheckpointGroup
from ..._checkpoint.libraries import ADAPTER_CONFIG
from ..._errors import CheckpointError, ShardingError
from ..._runtime.units.lookup import unit_around, units_in
from .._support import check_ranks, has_adapters, shard_options, tables_with_addresses, with_full_model
from ._loading import initialize, load_weights
from ._resuming import is_foreign, load_foreign
from ._saving import save_pretrained, save_weights
from ._trl import let_trl_hash_shards, refuse_settings

_SHARDED = "sharded"
"""The folder, in each of the Trainer's checkpoints, that `save_checkpoint` writes."""


class ShardedTrainer(Trainer):
    """A `Trainer` that shards the model instead of wrapping it in `DistributedDataParallel`.

    Each checkpoint is a folder that `from_pretrained` loads, and resumes at any world size. For TRL,
    derive a class from this one and its trainer: `class T(ShardedTrainer, DPOTrainer)`.

    Args:
        sharding: Keywords of `fully_shard`, for a model that is not sharded yet. The defaults are
            `policy="auto"`, the Trainer's device, and the first rank's weights.
    """

    model: Any
    optimizer: Any
    lr_scheduler: Any

    def __init__(self, *args: Any, sharding: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        shard_options({} if sharding is None else sharding)
        self._sharding, self._has_sharded = sharding, False
        let_trl_hash_shards(type(self))
        super().__init__(*args, **kwargs)
        self._shard_own_model()

    def _shard_own_model(self) -> None:
        """TRL's `__init__` may need it early. Otherwise it waits until that has made its changes."""
        if not self._has_sharded:
            self._shard(self.model)

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        self._shard_own_model()
        return super()._precompute_ref_logps(*args, **kwargs)  # type: ignore[misc]

    def _shard_helper(self, helper: nn.Module) -> None:
        """A reference, reward or teacher model has the trained one's precision, over all the ranks."""
        self._shard_own_model()
        settings = next(units_in(self.model)).settings
        fully_shard(
            helper,
            policy="auto",
            mixed_precision=settings.precision,
            cpu_offload=settings.offload,
            flatten_parameters=settings.flatten,
            device_id=self.args.device,
            sync_module_states=True,
        )

    def call_model_init(self, trial: Any = None) -> nn.Module:
        return self._shard(super().call_model_init(trial))

    def _shard(self, model: nn.Module) -> nn.Module:
        if not unit_around(model):
            is_empty = all(param.is_meta for param in model.parameters())
            defaults = {"device_id": self.args.device, "sync_module_states": not is_empty}
            options = shard_options(self._sharding or {}, **defaults)
            fully_shard(model, **options)
            if is_empty and isinstance(model, PreTrainedModel) and not options.get("param_init_fn"):
                initialize(model)
        elif self._sharding:
            raise ShardingError("The model is already sharded, so sharding would have no effect.")
        remedy = "Make the TrainingArguments before the model, with use_cpu=True if there is no accelerator."
        check_ranks(model, self.args.world_size, remedy)
        self._has_sharded = True
        return model

    def create_accelerator_and_postprocess(self) -> None:
        if rivals := [
            name for name in ("fsdp", "deepspeed", "parallelism_config") if getattr(self.args, name)
        ]:
            raise ShardingError(f"{type(self).__name__} does the sharding. Leave {rivals[0]} unset.")
        if self.args.n_gpu > 1:
            raise ShardingError("This process sees several GPUs. Start one process for each, with torchrun.")
        refuse_settings(type(self).__name__, self.args)
        super().create_accelerator_and_postprocess()
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise ShardingError(
                f"{type(self).__name__} does the sharding. Turn off accelerate's FSDP and DeepSpeed."
            )
        # The Trainer makes its own Accelerator, so a subclass of that has no way in. In evaluation mode
        # it still sets up autocast and compilation, but wraps nothing.
        prepare = functools.partial(
            self.accelerator.prepare_model, device_placement=False, evaluation_mode=True
        )

        def prepare_model(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if not any(units_in(model)) and model is not self.model:
                self._shard_helper(model)
            return prepare(model)

        self.accelerator.prepare_model = prepare_model
        self.accelerator.clip_grad_norm_ = self._clip

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        with tables_with_addresses(self.model):  # It counts them if the optimizer is from bitsandbytes.
            return super().create_optimizer(*args, **kwargs)

    def _clip(self, parameters: object, max_norm: float, norm_type: float = 2.0) -> Tensor:
        self.accelerator.unscale_gradients()
        return clip_grad_norm_(self.model, max_norm, norm_type)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Sharding does this, a unit at a time."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """All ranks must call this."""
        output_dir = str(self.args.output_dir) if output_dir is None else output_dir
        if self._has_own_format():
            with_full_model(
                CheckpointGroup(self.model, "save_model"),
                self.model,
                lambda: self._save(output_dir) if self.args.should_save else None,
                rank0_only=not self.args.save_on_each_node,
            )
        else:
            self._save_by_units(output_dir)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _has_own_format(self) -> bool:
        """A subclass's own `_save` expects a plain model, so the first rank is given the whole of it."""
        return type(self)._save is not Trainer._save

    def _save_by_units(self, output_dir: str) -> None:
        if has_adapters(self.model):
            save_pretrained(self.model, output_dir)
        else:  # The Trainer does not call the `save_pretrained` of another library's model either.
            save_weights(CheckpointGroup(self.model, "save_model"), self.model, output_dir)
            if self.args.should_save and Path(output_dir, ADAPTER_CONFIG).exists():
                warnings.warn(  # An error would cost this run its checkpoint.
                    f"{output_dir} holds an earlier run's adapter, which from_pretrained would put on top of "
                    f"the weights that were just saved. Remove its {ADAPTER_CONFIG}.",
                    stacklevel=2,
                )
        if self.args.should_save:
            processor = self.processing_class
            processor = getattr(self.data_collator, "tokenizer", None) if processor is None else processor
            if processor is not None:
                processor.save_pretrained(output_dir)
            torch.save(self.args, os.path.join(output_dir, TRAINING_ARGS_NAME))

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        save_checkpoint(
            Path(output_dir, _SHARDED),
            self.model,
            self.optimizer.optimizer,
            extra={"scheduler": self.lr_scheduler.state_dict()},
            trainable_only=has_adapters(self.model),
        )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        # Sharded weights are read later, in one pass with the optimizer's state.
        folder = Path(resume_from_checkpoint)
        if not (folder / _SHARDED).exists() and not is_foreign(folder):
            self._load_weights(resume_from_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The inherited method always runs, since a subclass such as GRPO's reads more state in it."""
        if checkpoint and (sharded := Path(checkpoint, _SHARDED)).exists():
            loaded = load_checkpoint(sharded, self.model, self.optimizer.optimizer, restore_rng=False)
            self.lr_scheduler.load_state_dict(loaded.extra["scheduler"])
        elif checkpoint and is_foreign(Path(checkpoint)):
            self._resume_foreign(Path(checkpoint))
        else:
            return super()._load_optimizer_and_scheduler(checkpoint)
        # An optimizer's file here is FSDP's, or an earlier run's. Without the scheduler's, none is read.
        with tempfile.TemporaryDirectory() as rest:
            for entry in Path(checkpoint).absolute().iterdir():
                if entry.name != SCHEDULER_NAME:
                    Path(rest, entry.name).symlink_to(entry)
            super()._load_optimizer_and_scheduler(rest)

    def _resume_foreign(self, folder: Path) -> None:
        if not (folder / SCHEDULER_NAME).is_file():
            raise CheckpointError(
                f"{folder} has no {SCHEDULER_NAME}, as when DeepSpeed's config names the scheduler, so only "
                f"a new run can start from it. {way_in(os.listdir(folder))}"
            )
        load_foreign(folder, self.model, self.optimizer.optimizer)
        self.lr_scheduler.load_state_dict(torch.load(folder / SCHEDULER_NAME, weights_only=True))
        for group, rate in zip(self.optimizer.param_groups, self.lr_scheduler.get_last_lr(), strict=True):
            group["lr"] = rate

    def _load_best_model(self) -> None:
        # The first rank may still be deleting older checkpoints.
        self.accelerator.wait_for_everyone()
        self._load_weights(str(self.state.best_model_checkpoint))

    def _load_weights(self, checkpoint: str) -> None:
        if self._has_own_format() and Path(checkpoint, _SHARDED).exists():
            load_checkpoint(Path(checkpoint, _SHARDED), self.model, restore_rng=False)
        elif is_foreign(Path(checkpoint)) and not any(Path(checkpoint).glob("*.safetensors")):
            load_foreign(Path(checkpoint), self.model, None)
        elif has_adapters(self.model) or self._has_own_format():
            super()._load_from_checkpoint(checkpoint)
        else:
            load_weights(self.model, Path(checkpoint), strict=True, api=type(self).__name__)


class ShardedSeq2SeqTrainer(ShardedTrainer, Seq2SeqTrainer):
    """A `ShardedTrainer` that can evaluate with `generate`."""
