"""NCCL and CUDA streams, on up to four GPUs."""

import functools

import pytest
import torch
from support.models import Block, Stack, batch, by_block, loss_of

from composable_fsdp import (
    MixedPrecision,
    ShardingStrategy,
    checkpoint_module,
    clip_grad_norm_,
    load_checkpoint,
    replicate,
    save_checkpoint,
)
from composable_fsdp.testing import RankPool, Twins

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

WAYS = {
    "zero3": by_block(device_id="cuda"),
    "zero2": by_block(device_id="cuda", strategy=ShardingStrategy.SHARD_GRAD_OP, flatten_parameters=True),
    "offload": by_block(device_id="cuda", cpu_offload=True),
    "float64": by_block(device_id="cuda", mixed_precision=MixedPrecision(param_dtype=torch.float64)),
    "recomputed": lambda model: checkpoint_module(by_block(device_id="cuda")(model), policy={Block}),
    "replicate": functools.partial(replicate, device_id="cuda"),
}


@pytest.fixture(scope="module")
def gpus():
    with RankPool(min(torch.cuda.device_count(), 4), device_type="cuda") as pool:
        yield pool


def work(model, rank):
    loss_of(model(batch(width=512))).backward()


def train(way, folder):
    twins = Twins(lambda: Stack(4, 512, 4099), WAYS[way])
    twins.train(work, steps=5, atol=1e-4)
    save_checkpoint(folder, twins.model, twins.optimizers[1])
    load_checkpoint(folder, twins.model, twins.optimizers[1])
    twins.train(work, steps=1, atol=1e-4)


@pytest.mark.parametrize("way", WAYS)
def test_training_on_gpus_equals_one_cpu_process(gpus, way, tmp_path):
    gpus.run(train, way, tmp_path / "checkpoint")


def steps_without_waiting():
    model = by_block(device_id="cuda")(Stack())
    optimizer, x = torch.optim.AdamW(model.parameters(), fused=True), batch().cuda()
    try:
        for step in range(8):
            torch.cuda.set_sync_debug_mode("error" if step > 3 else "default")
            loss_of(model(x)).backward()
            clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_host_never_waits_for_the_device_in_the_steady_state(gpus):
    gpus.run(steps_without_waiting)
