"""`offloaded` and `offload_optimizer` beside tensor and expert parallelism."""

import functools

import pytest
import torch
from support.models import Stack, loss_of
from support.parallel import Mixtures, ParallelTwins, expert_parallel, tensor_parallel
from support.ranks import on_wire

from composable_fsdp import CPUOffload, iter_full_state, offloaded, save_checkpoint

pytestmark = [pytest.mark.usefixtures("current_device"), pytest.mark.transports("simulated")]
STATE_ONLY = CPUOffload(offload_params=False, offload_optimizer=True)


@on_wire(world=4)
def test_tensor_parallel_blocks_of_unequal_sizes_sleep_and_step_in_parts(tmp_path):
    twins = ParallelTwins(Stack, functools.partial(tensor_parallel, cpu_offload=STATE_ONLY))
    twins.train(steps=2)
    with offloaded(twins.model, twins.optimizers[1]):
        assert all(param.is_cpu for param in twins.model.parameters())
        torch.testing.assert_close(dict(iter_full_state(twins.model)), dict(twins.reference.state_dict()))
        save_checkpoint(tmp_path / "saved", twins.model, twins.optimizers[1])
    twins.train(steps=2)


@on_wire(world=4)
def test_experts_on_meshes_of_their_own_do_too():
    def work(model, rank):
        loss_of(model(twins.batch(rank), torch.randint(3, (4,), device="cpu"))).backward()

    twins = ParallelTwins(Mixtures, functools.partial(expert_parallel, cpu_offload=STATE_ONLY), peers=1)
    twins.train(work, 2)
    with offloaded(twins.model, twins.optimizers[1]):
        assert all(param.is_cpu for param in twins.model.parameters())
    twins.train(work, 1)
