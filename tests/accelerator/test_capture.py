"""A replayed graph would skip the host's part of a step. Here the device only claims to capture one."""

from unittest import mock

import pytest
import torch
from support.device import here
from support.models import Stack, backward, batch, by_block, loss_of
from support.ranks import on_simulator

from composable_fsdp import ShardingError, clip_grad_norm_, replicate
from composable_fsdp.testing import Twins


def refused(work, *args):
    module = torch.get_device_module(here())
    capturing = mock.patch.object(module, "is_current_stream_capturing", lambda: True, create=True)
    with capturing, pytest.raises(ShardingError, match="CUDA graph is being captured"):
        work(*args)


@pytest.mark.parametrize("shard", [by_block(), replicate], ids=["sharded", "replicated"])
@on_simulator
def test_each_part_of_a_step_refuses_a_capture_and_training_goes_on(shard):
    twins = Twins(Stack, shard)
    twins.train(backward)
    refused(twins.model, batch())
    refused(loss_of(twins.model(batch())).backward)
    twins.zero_grad()
    twins.run(backward)
    if shard is not replicate:  # A replica's clipping is all on the device.
        refused(clip_grad_norm_, twins.model, 0.01)
    refused(twins.optimizers[1].step)
    twins.step()
    twins.train(backward)
