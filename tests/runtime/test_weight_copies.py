"""A weight that a forward sees as a copy, in another order or dtype than it is stored in, passes for it."""

import pytest
import torch
from support.adapter import world
from support.models import WIDTH, Flow, backward, batch, by_name, linear, loss_of
from support.ranks import keeping_weights, on_ranks
from torch import nn
from torch.distributed.tensor import Shard

from composable_fsdp import MixedPrecision, ShardingStrategy, fsdp2
from composable_fsdp.testing import Twins


@pytest.fixture(autouse=True)
def _as_the_adapter_needs_it(monkeypatch):
    monkeypatch.setenv("TEST_ON_CURRENT_DEVICE", "1")


def by_columns(model):
    fsdp2.fully_shard(model[0], mesh=world(), shard_placement_fn=lambda param: Shard(1))
    for module in (*model[1:], model):
        fsdp2.fully_shard(module, mesh=world())
    return model


FLOAT64 = MixedPrecision(param_dtype=torch.float64)
SHARDINGS = {
    "channels last": by_name("0", "1", "2"),
    "channels last, cached": by_name("0", "1", "2", weight_cache="1MiB"),
    "channels last, kept until backward": by_name("0", "1", "2", strategy=ShardingStrategy.SHARD_GRAD_OP),
    "channels last, not divided": by_name("0", "1", "2", strategy=ShardingStrategy.NO_SHARD),
    "by columns": by_columns,
    "in the stored order": by_name("0", "1", "2"),
    "cast, not divided": by_name("0", "1", "2", strategy=ShardingStrategy.NO_SHARD, mixed_precision=FLOAT64),
}
each_sharding = pytest.mark.parametrize("kind", SHARDINGS)


def twins_of(kind, flow):
    def build():
        conv = nn.Conv2d(2, WIDTH, 2, bias=False)
        conv = conv.to(memory_format=torch.channels_last) if "channels last" in kind else conv
        first = Flow(flow, conv=conv)
        first.kept = []
        return nn.Sequential(first, linear(), linear())

    return Twins(build, SHARDINGS[kind])


def scaled(x, weight):
    return x * (weight * torch.arange(8.0).view(2, 2, 2)).sum((1, 2, 3))


@each_sharding
@on_ranks
def test_a_view_that_the_first_forward_has_cached_follows_the_steps(kind):
    def flow(m, x):
        m.kept = m.kept or [m.conv.weight.detach()[:]]
        return scaled(x, m.conv.weight) + scaled(x, m.kept[0]).tanh()

    with keeping_weights():
        twins_of(kind, flow).train(backward, steps=4)


@each_sharding
@on_ranks
def test_an_edit_through_a_kept_weight_counts_after_its_unit_has_resharded(kind):
    def flow(m, x):
        m.kept.append(m.conv.weight)
        return scaled(x, m.conv.weight)

    twins = twins_of(kind, flow)
    for _ in range(4):
        twins.zero_grad()
        twins.run(backward)
        for model in twins:
            with torch.no_grad():
                model[0].kept[-1].mul_(0.5)
            model[0].kept.clear()
        twins.step()
        twins.assert_same()


@each_sharding
@on_ranks
def test_a_forward_may_assign_to_the_weight_and_put_it_back(kind):
    def flow(m, x):
        old = m.conv.weight.data
        m.conv.weight.data = old.sign()
        x = scaled(x, m.conv.weight)
        m.conv.weight.data = old.clamp(-0.2, 0.2)
        return x

    twins_of(kind, flow).train(backward, steps=4)


@each_sharding
@on_ranks
def test_a_write_that_torch_does_not_count_is_kept(kind):
    def flow(m, x):
        m.conv.weight[0].data.clamp_(-0.05, 0.05)
        return scaled(x, m.conv.weight)

    twins_of(kind, flow).train(backward, steps=4)


@each_sharding
@on_ranks
def test_a_backward_after_a_step_raises_as_in_one_process(kind):
    twins = twins_of(kind, lambda m, x: x * m.conv.weight.square().sum())
    model = twins.model
    loss = loss_of(model(batch()))
    loss.backward(retain_graph=True)
    torch.optim.SGD(model[0].parameters(), lr=0.1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
