"""`offloaded` and `offload_optimizer` beside tensor parallelism."""

import functools

import pytest
import torch
from support.models import Stack
from support.parallel import ParallelTwins, tensor_parallel
from support.ranks import on_wire

from composable_fsdp import CPUOffload, iter_full_state, offloaded, save_checkpoint

pytestmark = pytest.mark.usefixtures("current_device")


@pytest.mark.parametrize("state_only", [False, True])
@on_wire(world=4)
def test_tensor_parallel_blocks_of_unequal_sizes_sleep_and_step_in_parts(state_only, tmp_path):
    offload = CPUOffload(offload_params=False, offload_optimizer=state_only)
    twins = ParallelTwins(Stack, functools.partial(tensor_parallel, cpu_offload=offload))
    twins.train(steps=2)
    with offloaded(twins.model, twins.optimizers[1]):
        assert all(param.is_cpu for param in twins.model.parameters())
        torch.testing.assert_close(dict(iter_full_state(twins.model)), dict(twins.reference.state_dict()))
        save_checkpoint(tmp_path / "saved", twins.model, twins.optimizers[1])
    twins.train(steps=2)
