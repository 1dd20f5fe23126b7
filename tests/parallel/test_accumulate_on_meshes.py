"""`accumulate` beside tensor and expert parallelism, and on the adapter's models."""

import pytest
import torch
import torch.distributed as dist
from support.adapter import Even, by_blocks
from support.parallel import Mixtures, expert_parallel, tensor_parallel
from support.ranks import on_ranks
from support.uneven import (
    assert_exact_step,
    assert_exact_steps,
    assert_same_gradients,
    batches_for,
    seeded_pair,
    summed_loss,
)

from composable_fsdp import ShardingError, accumulate

pytestmark = pytest.mark.usefixtures("current_device")


@pytest.mark.parametrize("sequence", [False, True])
@on_ranks(world=4)
def test_ranks_that_share_a_batch_count_once(sequence):
    plain, model = seeded_pair(lambda model: tensor_parallel(model, sequence=sequence))
    assert_exact_steps(plain, model, [[], [2, 4]], index=dist.get_rank() // 2)
    with pytest.raises(ShardingError, match="must give accumulate equally many batches"):
        accumulate(model, batches_for([[2], [], [2], [2]])[dist.get_rank()], summed_loss(model))


@on_ranks(world=4)
def test_ranks_that_share_a_batch_and_both_run_out_of_memory_both_split_it():
    plain, model = seeded_pair(tensor_parallel)

    def run_out(module, args):
        if len(args[0]) > 2:
            raise torch.OutOfMemoryError

    model.blocks[1].register_forward_pre_hook(run_out)
    assert_exact_step(plain, model, [[2], [1, 4]], index=dist.get_rank() // 2, split=lambda x: x.chunk(2))


@on_ranks(world=4)
def test_experts_need_equally_many_batches_of_any_sizes():
    plain, model = seeded_pair(expert_parallel, Mixtures)
    everyone = batches_for([[1, 2], [3, 1], [2, 2], [5, 1]])

    def loss_of(model):
        return lambda rows: (model(rows, torch.arange(len(rows), device="cpu") % 4).square().sum(), len(rows))

    accumulate(model, everyone[dist.get_rank()], loss_of(model))
    (sum(loss_of(plain)(rows)[0] for own in everyone for rows in own) / 17).backward()
    assert_same_gradients(plain, model)
    with pytest.raises(ShardingError, match="must give accumulate equally many batches"):
        accumulate(model, everyone[dist.get_rank()][: dist.get_rank()], loss_of(model))


@on_ranks
def test_a_model_of_the_adapter_whatever_it_divides_by():
    plain, model = seeded_pair(by_blocks(), Even)
    assert_exact_steps(plain, model, [[2, 3], []])
    for unit in (model, *model.blocks):
        unit.set_gradient_divide_factor(1.0)
    assert_exact_steps(plain, model, [[2, 3], [1]])
