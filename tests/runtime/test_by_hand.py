"""Programs that take, reduce or apply gradients themselves, or mix a rank's own values with sharded ones."""

import pytest
import torch
import torch.distributed as dist
from support.models import Block, Flow, Stack, backward, batch, by_block, linear, loss_of
from support.parity import assert_same_on_equal_batches
from support.ranks import on_ranks
from torch import nn

from composable_fsdp import RankMismatchError, replicate
from composable_fsdp.testing import Twins


@pytest.mark.parametrize("shard", [by_block(), replicate])
@on_ranks
def test_gradients_that_are_accumulated_by_hand_are_averaged(shard):
    def work(model, rank):
        params = list(model.parameters())
        for _ in range(2):
            for param, grad in zip(params, torch.autograd.grad(loss_of(model(batch())), params), strict=True):
                if param.grad is None:
                    param.grad = grad
                else:
                    param.grad += grad

    Twins(Stack, shard).train(work)


@on_ranks
def test_the_users_own_collectives_write_to_sharded_tensors():
    def work(model):
        backward(model)
        for param in model.parameters():
            dist.all_reduce(param.grad)
            param.grad /= dist.get_world_size()

    assert_same_on_equal_batches(Stack, by_block(), work)


class Adjoint(torch.autograd.Function):
    """Differentiates `module` in backward, with respect to the parameters that forward was given."""

    @staticmethod
    def forward(ctx, module, x, *params):
        ctx.module = module
        ctx.save_for_backward(x, *params)
        return module(x)

    @staticmethod
    def backward(ctx, grad):
        x, *params = ctx.saved_tensors
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return None, *torch.autograd.grad(ctx.module(x), (x, *params), grad, allow_unused=True)


@on_ranks
def test_an_adjoint_method_gets_the_gradients_of_its_own_units_weights():
    def flow(self, x):
        return Adjoint.apply(self.field, x, *self.field.parameters())

    Twins(lambda: Flow(flow, field=linear())).train(backward)


@on_ranks
def test_a_sharded_operand_gives_a_whole_gradient():
    def work(model, rank):
        anchor = model.head.bias.detach().clone()
        (loss_of(model(batch())) * torch.dot(model.head.bias, anchor)).backward()

    Twins(Stack, by_block()).train(work)


class Recompute(torch.autograd.Function):
    """Checkpointing that keeps the parameters on `ctx`, as diffusion models' own does."""

    @staticmethod
    def forward(ctx, module, x, *params):
        ctx.module, ctx.x, ctx.params = module, x, params
        return module(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.x.detach().requires_grad_()
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.module(x), (x, *ctx.params), grad, allow_unused=True)


@on_ranks
def test_checkpointing_by_hand_gets_the_gradients_of_its_own_units_weights():
    def flow(self, x):
        return Recompute.apply(self.block, x, *self.block.parameters())

    Twins(lambda: Flow(flow, block=Block())).train(backward)


@on_ranks
def test_noise_like_a_weight_is_each_ranks_own():
    def work(model, rank):
        weight = model.head.weight + 0.3 * torch.randn_like(model.head.weight)
        loss_of(nn.functional.linear(model(batch()), weight)).backward()

    Twins(Stack, by_block()).train(work)


@pytest.mark.parametrize("kind", [int, torch.tensor])
@on_ranks
def test_gradients_that_are_divided_by_a_ranks_own_count_are_named(kind):
    model = by_block()(Stack())
    backward(model)
    model.head.bias.grad.div_(kind(1 + dist.get_rank()))
    with pytest.raises(RankMismatchError, match=r"changing head\.bias\.grad"):
        backward(model)
