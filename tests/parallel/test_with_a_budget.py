"""`memory` beside tensor and expert parallelism."""

import pytest
import torch
from support.hosts import needing_nothing
from support.models import Block, Stack, loss_of
from support.parallel import Mixture, Mixtures, ParallelTwins, expert_parallel, tensor_parallel
from support.ranks import on_wire
from support.spy import runtime_of

from composable_fsdp import checkpoint_module
from composable_fsdp._runtime.memory.choice import Use

pytestmark = pytest.mark.usefixtures("current_device")


def assert_trains_on_three_micro_batches(twins, work):
    for _ in range(5):
        for _ in range(3):
            twins.run(work)
        twins.step(), twins.zero_grad()
    twins.assert_same()
    assert {Use.WEIGHTS, Use.GRADIENTS, Use.ACTIVATIONS} <= set(
        runtime_of(twins.model).executor.cache.choice.by_use()
    )


@on_wire(world=4)
def test_tensor_parallel_blocks_keep_weights_gradients_and_activations():
    with needing_nothing():
        twins = ParallelTwins(
            Stack, lambda m: tensor_parallel(checkpoint_module(m, policy={Block}), memory="1GiB")
        )
        assert_trains_on_three_micro_batches(twins, twins.backward)


@on_wire(world=4)
def test_experts_that_get_different_tokens_do_too():
    def work(model, rank):
        loss_of(model(twins.batch(rank), torch.randint(3, (4,), device="cpu"))).backward()

    with needing_nothing():
        twins = ParallelTwins(
            Mixtures,
            lambda m: expert_parallel(checkpoint_module(m, policy={Mixture}), memory="1GiB"),
            peers=1,
        )
        assert_trains_on_three_micro_batches(twins, work)
