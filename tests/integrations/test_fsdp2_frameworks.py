"""Lightning and torchtitan, unchanged, on FSDP2 and after `fsdp2.install()`."""

import dataclasses
import functools
import importlib
import os
import sys
from pathlib import Path
from unittest import mock

import lightning
import pytest
import torch
import torch.distributed as dist
from integrations.engines import TORCHS, assert_same_runs, weights_of
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from support.models import Stack, loss_of
from support.ranks import on_ranks
from torch.distributed.fsdp import FSDPModule, fully_shard

TITAN = Path(sys.prefix, "torchtitan")
needs_titan = pytest.mark.skipif(
    not (TITAN.is_dir() or os.environ.get("CI")), reason="`make test-integrations` installs torchtitan"
)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.losses = Stack(), []

    def configure_model(self):
        for module in (*self.net.blocks, self.net):
            fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, rows):
        loss = loss_of(self.net(rows))
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02, eps=1e-4)


def fit(distributed, name, folder, resume):
    strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=distributed)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        plugins=[TorchElasticEnvironment()],
        max_epochs=2,
        accumulate_grad_batches=2,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
    )
    module, rows = Module(), torch.randn(16, 6)
    trainer.fit(module, torch.utils.data.DataLoader(rows, 2), ckpt_path=resume and resume / "epoch=0.ckpt")
    return module.losses, weights_of(module, name)


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("distributed", [True, False])
@on_ranks
def test_lightnings_model_parallel_strategy(distributed, tmp_path):
    assert_same_runs(functools.partial(fit, distributed), tmp_path)


def titan_on_cpus():
    """It asks the device's module for its name and its memory, which a CPU's does not know."""
    sys.modules.setdefault(
        "torchtitan.distributed.minimal_async_ep.kernels", mock.Mock()
    )  # They need Triton.
    device = mock.Mock(**{"memory_stats.return_value": {}, "get_device_name.return_value": "cpu"})
    device.get_device_properties.return_value.total_memory = 1
    device.device_count.return_value = dist.get_world_size()
    with (
        mock.patch.object(sys, "path", [str(TITAN), *sys.path]),
        mock.patch.multiple(
            "torch._utils", _get_available_device_type=lambda: "cpu", _get_device_module=lambda kind: device
        ),
    ):
        importlib.import_module("torchtitan.tools.utils")


class Batches:
    def __init__(self, dp_rank, **_):
        self.rank, self.taken = dp_rank, 0

    def __iter__(self):
        while True:
            self.taken += 1
            ids = torch.randint(
                2048, (2, 9), generator=torch.Generator().manual_seed(10 * self.taken + self.rank)
            )
            yield {"input": ids[:, :-1], "positions": torch.arange(8).repeat(2, 1)}, ids[:, 1:]

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


def debug_llama(name, folder, resume):
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    config = llama3_debugmodel()
    config.dump_folder, config.debug.seed = str(folder), 0
    config.training = dataclasses.replace(
        config.training, steps=4, seq_len=8, local_batch_size=2, mixed_precision_param="float32"
    )
    del config.model_spec.model.layers[2:]
    for layer in config.model_spec.model.layers:  # Flex attention has no backward on CPUs.
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    for group in config.optimizer.param_groups:
        group.optimizer_kwargs["eps"] = 1e-3
    assert config.parallelism.spmd_backend == "spmd_types"  # This default passes `dp_mesh_dims`.
    if name == TORCHS:  # The FSDP2 of torch 2.13 does not read its annotations.
        config.parallelism.spmd_backend = "partial_dtensor"
    config.checkpoint.enable, config.checkpoint.interval, config.checkpoint.keep_latest_k = True, 2, 0
    if resume:
        config.checkpoint.initial_load_path = str(resume / "checkpoint/step-2")
        config.checkpoint.initial_load_model_only = False
    return config


def titan(tensor_parallel, name, folder, resume):
    titan_on_cpus()
    from torchtitan import trainer as train

    config = debug_llama(name, folder, resume)
    config.parallelism.tensor_parallel_degree = tensor_parallel
    with (
        mock.patch.object(type(config.dataloader), "build", Batches),
        mock.patch.object(type(config.tokenizer), "build"),
        mock.patch.object(train.dist_utils, "set_pg_timeouts"),
        mock.patch.object(train.utils, "GarbageCollection"),
        mock.patch.object(train.utils, "get_peak_flops", lambda name: 1.0),
        mock.patch.object(train, "time", wraps=train.time, sleep=mock.Mock()),
        mock.patch.dict(os.environ, LOCAL_RANK=str(dist.get_rank())),
    ):
        trainer, log = train.Trainer(config), []
        (model,) = trainer.model_parts
        start_alike(model)
        for module in (module for module in model.modules() if isinstance(module, FSDPModule)):
            module.set_force_sum_reduction_for_comms(True)  # gloo lacks FSDP2's other way to sum
        trainer.metrics_processor.log = lambda step, loss, most, norm, **_: log.extend([loss, norm])
        trainer.train()
        trainer.close()
    return log, weights_of(model, name)


@torch.no_grad()
def start_alike(model):
    """FSDP2 draws each rank's part by itself, and we draw the numbers of one process."""
    for number, param in enumerate(model.parameters()):
        assert param.detach().full_tensor().std() > 0 or param.ndim == 1
        whole = torch.randn(param.shape, generator=torch.Generator().manual_seed(number)) * 0.05 + (
            param.ndim == 1
        )
        param.copy_(torch.distributed.tensor.distribute_tensor(whole, param.device_mesh, param.placements))


@needs_titan
@pytest.mark.transports("collectives")
@on_ranks
def test_torchtitans_debug_llama(tmp_path):
    assert_same_runs(functools.partial(titan, 1), tmp_path)


@needs_titan
@pytest.mark.soak
@on_ranks(world=4)
def test_torchtitans_debug_llama_with_tensor_parallelism(tmp_path):
    assert_same_runs(functools.partial(titan, 2), tmp_path)
