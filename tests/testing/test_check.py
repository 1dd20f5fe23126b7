"""The check against one plain process must pass what is right, and name what is not."""

import os
import random
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

from composable_fsdp import fully_shard
from composable_fsdp.testing import RankError, RankPool, Twins, assert_trains_the_same


def network():
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Linear(5, 2))


def rows():
    return torch.randn(4, 3) * random.uniform(1, 2)


@pytest.mark.parametrize("batch", [rows, lambda: (rows(),), lambda: {"input": rows()}])
@pytest.mark.parametrize("reduce_op", ["mean", "sum"])
def test_buffers_and_random_draws_are_each_ranks_own(pools, batch, reduce_op):
    assert_trains_the_same(
        network, batch, ranks=pools.of("collectives", 2), policy="auto", reduce_op=reduce_op
    )


def test_a_gradient_that_is_not_averaged_is_named():
    def shard(model):
        fully_shard(model, ignored_modules=[model[3]])

    with pytest.raises(AssertionError, match=r"3\.weight\.grad differs from one process after round 1"):
        assert_trains_the_same(network, rows, shard=shard)


def spoil(how):
    twins = Twins(network)
    twins.train(lambda model, rank: model(rows()).sum().backward(), steps=1)
    with torch.no_grad():
        how(twins.model)
    with pytest.raises(AssertionError) as caught:
        twins.assert_same()
    return str(caught.value)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (lambda model: model[0].bias.add_(0.01), "0.bias differs"),
        (lambda model: model[1].running_var.add_(0.01), "1.running_var differs"),
        (lambda model: model[3].zero_grad(), "3.weight.grad is None when sharded only"),
        (lambda model: model.append(nn.Linear(2, 2)), "The parameters are"),
    ],
)
def test_each_kind_of_difference_is_seen(wire, how, message):
    assert all(message in said for said in wire(spoil, how))


def test_a_pool_keeps_its_ranks_and_not_their_environment(pools):
    def look():
        return dist.get_rank(), os.getpid(), os.environ.get("COLOUR")

    first, second = (
        pools.of("collectives", 2).run(look, env={"COLOUR": "red"}),
        pools.of("collectives", 2).run(look),
    )
    assert [(rank, colour) for rank, _, colour in first] == [(0, "red"), (1, "red")]
    assert second == [(rank, pid, None) for rank, pid, _ in first]


def test_a_pool_reports_a_failure_and_starts_again():
    with RankPool(2) as pool:
        for fail, message in [
            (lambda: 1 / 0, "ZeroDivisionError"),
            (lambda: os._exit(1), "The process died"),
            (os.abort, "(?s)The process died.*Aborted.*in _answer"),
            (lambda: time.sleep(60), "No answer in 1 s"),
        ]:
            assert pool.run(dist.get_world_size) == [2, 2]
            with pytest.raises(RankError, match=message) as caught:
                pool.run(lambda fail=fail: dist.get_rank() and fail(), timeout=1)
            assert list(caught.value.failures) == [1]


@pytest.mark.parametrize("size", [0, -1, 2.0, True, "2"])
def test_a_bad_world_size_is_refused(size):
    with pytest.raises(ValueError, match="world_size must be a positive integer"):
        RankPool(size)
