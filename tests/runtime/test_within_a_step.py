"""What programs do to weights during a forward, or before its backward."""

import time
import warnings

import pytest
import torch
import torch.distributed as dist
from support.models import Flow, Stack, backward, batch, by_block, linear, loss_of
from support.parity import assert_same_on_equal_batches
from support.ranks import on_ranks

from composable_fsdp import ShardingStrategy, fully_shard
from composable_fsdp.testing import Twins


@pytest.mark.parametrize("fused", [False, True])
@on_ranks
def test_a_forward_updates_a_momentum_encoder_that_spans_units(fused):
    def flow(self, x):
        query = self.query(x)
        keys, queries = list(self.key.parameters()), list(self.query.parameters())
        with torch.no_grad():
            if fused:
                torch._foreach_lerp_(keys, queries, 0.5)
            else:
                for old, new in zip(keys, queries, strict=True):
                    old.mul_(0.5).add_(new, alpha=0.5)
            key = self.key(x.flip(0))
        return query - key

    def build():
        return Flow(flow, query=Stack(2), key=Stack(2).requires_grad_(False))

    assert_same_on_equal_batches(build, by_block(), backward)


@pytest.mark.parametrize("shard", [by_block(), by_block(strategy=ShardingStrategy.SHARD_GRAD_OP)])
@on_ranks
def test_an_edit_through_data_between_forward_and_backward(shard):
    def work(model):
        loss = loss_of(model(batch()))
        for index, param in enumerate(model.parameters()):
            param.data.mul_(0.9)
            time.sleep(0.1 * (index == 0 and dist.get_rank() == 1))
        loss.backward()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* still refers to a gathered weight")  # The graph does, rightly.
        assert_same_on_equal_batches(Stack, shard, work)


@on_ranks
def test_a_parameter_that_is_frozen_after_forward_gets_no_gradient():
    def work(model, rank):
        loss = loss_of(model.requires_grad_()(batch()))
        model.blocks[1].requires_grad_(False)
        loss.backward()

    Twins(Stack, by_block()).train(work)


def swap_and_restore(self, x):
    old = self.layer.weight.data
    self.layer.weight.data = old.sign()
    x = self.layer(x)
    self.layer.weight.data = old
    return x


def edit_the_data_of_a_view(self, x):
    self.layer.weight[0].data.zero_()
    return self.layer(x)


def hook_once(self, x):
    if not hasattr(self, "hook"):
        self.hook = self.layer.weight.register_hook(lambda grad: grad * 0.5)
    return self.layer(x)


def thaw(self, x):
    self.frozen.requires_grad_(True)
    return self.frozen(self.layer(x))


def freeze(self, x):
    self.layer.weight.requires_grad_(False)
    return self.layer(x)


def keep_the_weight(self, x):
    self.last = self.layer.weight
    return self.layer(x)


@pytest.mark.parametrize(
    "flow", [swap_and_restore, edit_the_data_of_a_view, hook_once, thaw, freeze, keep_the_weight]
)
@on_ranks
def test_a_forward_treats_its_weight_as_a_parameter(flow):
    def build():
        return Flow(flow, layer=linear(), frozen=linear().requires_grad_(False))

    assert_same_on_equal_batches(build, fully_shard, backward)


@on_ranks
def test_a_weight_that_forward_returned_is_edited_afterwards():
    def work(model):
        output, weight = model(batch())
        loss_of(output).backward()
        with torch.no_grad():
            weight.mul_(0.5)

    def build():
        return Flow(lambda self, x: (self.layer(x), self.layer.weight), layer=linear())

    assert_same_on_equal_batches(build, fully_shard, work)


@pytest.mark.parametrize("shard", [by_block(), by_block(strategy=ShardingStrategy.SHARD_GRAD_OP)])
@on_ranks
def test_backward_refuses_weights_whose_data_was_replaced(shard):
    model = shard(Stack())
    loss = loss_of(model(batch()))
    model.head.weight.data = model.head.weight.data * 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.cpu_only("numpy takes no tensor from an accelerator.")
@on_ranks
def test_an_array_of_a_weight_is_a_copy_and_refuses_edits():
    with pytest.raises(ValueError, match="read-only"):
        by_block()(Stack()).head.weight.detach().numpy()[0] = 0
