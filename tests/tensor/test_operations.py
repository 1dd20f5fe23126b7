"""A sharded tensor gives what the whole one would."""

import math

import pytest
import torch
import torch.distributed as dist
from support.ranks import on_ranks
from support.spy import spy
from torch import nn

from composable_fsdp import ShardingError, fully_shard
from composable_fsdp.testing import whole

SHAPES = [(), (1,), (2, 3), (7, 2, 2)]

LOCAL = [
    lambda t: t * 2 + t.exp(),
    lambda t: torch.where(t > 0, t, 0.5),
    lambda t: t.double().clone(),
    lambda t: t * torch.tensor(3.0),
    lambda t: torch.full_like(t, 2),
    lambda t: t.isnan() | (t < 0),
    lambda t: torch._foreach_mul([t, t], [2.0, 3.0])[1],
]
REDUCTIONS = [
    torch.sum,
    torch.mean,
    torch.max,
    torch.min,
    lambda t: t.abs().amin(),
    lambda t: (t > 0).sum(),
    lambda t: (t > 0).any(),
    lambda t: (t > -9).all(),
    lambda t: t.sum(dtype=torch.float64),
    *(lambda t, p=p: torch.linalg.vector_norm(t, p) for p in (0, 1, 2, 3.5, math.inf, -math.inf, -1)),
    lambda t: torch.stack(torch._foreach_norm([t, t * 2, torch.ones(2)])),
]
OTHERS = [
    lambda t: t.sum(0),
    lambda t: t.flatten().cumsum(0),
    lambda t: t.reshape(1, -1).t() @ t.reshape(1, -1),
    lambda t: t + torch.ones(3, *t.shape),
    lambda t: torch.stack([t, t]).sort(0).values,
    lambda t: t.unsqueeze(0).unbind()[0].view(torch.int32),
    lambda t: torch.tensor(t.tolist()),
    lambda t: torch.tensor(t.flatten()[0].item()),
    lambda t: torch.tensor(torch.equal(t, t + 0) and not torch.allclose(t, t + 1)),
]


def model_and_wholes(**options):
    torch.manual_seed(0)
    wholes = [torch.randn(shape) for shape in SHAPES]
    return fully_shard(nn.ParameterList(tensor.clone() for tensor in wholes), **options), wholes


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("flatten", [False, True])
@on_ranks(world=3)
def test_operations_give_the_whole_result(flatten, mode):
    model, wholes = model_and_wholes(flatten_parameters=flatten, shard_size_multiple=4)
    with mode():
        for param, plain in zip(model, wholes, strict=True):
            for operation in (*LOCAL, *REDUCTIONS, *OTHERS):
                torch.testing.assert_close(whole(operation(param)), operation(plain))


@on_ranks(world=3)
def test_elementwise_operations_and_printing_send_nothing():
    model, _ = model_and_wholes()
    with spy(model) as sent, torch.no_grad():
        for param in model:
            if param.numel() != 1:  # which, times a rank's own loss, is a metric
                assert all(hasattr(operation(param.clone()), "to_local") for operation in LOCAL)
            assert f"shape={tuple(param.shape)}" in f"{param} {param.data} {param[None]!r}"
        str(model)
    assert (sent.messages, sent.checks) == ([], 0)


@on_ranks(world=3)
def test_the_local_part_is_what_chunk_gives():
    model, wholes = model_and_wholes()
    for param, plain in list(zip(model, wholes, strict=True))[1:]:
        chunks = [*plain.chunk(3), plain[:0], plain[:0]]
        assert isinstance(param, nn.Parameter) and param.shape == plain.shape
        assert torch.equal(param.to_local(), chunks[dist.get_rank()])


@on_ranks
def test_a_random_fill_draws_what_one_process_would():
    model, wholes = model_and_wholes()
    results = []
    for tensor in (model[3], wholes[3]):
        torch.manual_seed(5)
        results.append((whole(nn.init.uniform_(tensor)), torch.rand(2)))
    torch.testing.assert_close(*results)


@on_ranks
def test_raw_pointers_and_changes_of_shape_in_place_are_refused():
    model, _ = model_and_wholes()
    with pytest.raises(ShardingError, match=r"3 is sharded.*to_local"):
        model[3].data_ptr()
    with pytest.raises(ShardingError, match=r"Assign to its \.data"), torch.no_grad():
        model[2].t_()
    with pytest.raises(ShardingError, match=r"can't have \(9,\)"):
        model[2].grad = torch.ones(9)
    assert model[3].to_local().data_ptr()


@on_ranks
def test_full_tensor_is_differentiable():
    model, wholes = model_and_wholes()
    (model[2].full_tensor().square().sum() * (1 + 2 * dist.get_rank())).backward()
    torch.testing.assert_close(whole(model[2].grad), 4 * wholes[2])


@on_ranks
def test_a_metric_from_a_parameter_and_each_ranks_own_number():
    model, wholes = model_and_wholes()
    mine = dist.get_rank() + 1.0
    with torch.no_grad():
        for metric in (lambda ts: mine * ts[0].exp(), lambda ts: (torch.tensor(mine) * ts[2]).sum()):
            torch.testing.assert_close(metric(model), metric(wholes))
