"""Which of an optimizer's state is sharded for it, and which is left as it is."""

import copy
from unittest import mock

import pytest
import torch
from support.models import WIDTH, Flow, Stack, backward, by_block
from support.ranks import on_ranks, on_wire
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from composable_fsdp import fully_shard
from composable_fsdp._tensor import ShardedTensor
from composable_fsdp.testing import Twins


@on_wire
def test_state_from_local_parts_stays_plain_when_parameters_are_added():
    """The weight has one row, so rank 0's part has the shape of the whole."""
    model = fully_shard(nn.Linear(WIDTH, 1))
    optimizer = torch.optim.SGD([model.weight])
    backward(model)
    optimizer.step()
    optimizer.state[model.weight]["own"] = own = model.weight.to_local() + 1
    optimizer.add_param_group({"params": model.bias})
    optimizer.step()
    assert optimizer.state[model.weight]["own"] is own


@on_wire
def test_whole_state_is_sharded_however_often_it_is_loaded():
    plain, model = Stack(), by_block()(Stack())
    source, optimizer = (torch.optim.Adam(each.parameters()) for each in (plain, model))
    backward(plain)
    source.step()
    for loads in (0, 1, 2, 2):
        for _ in range(loads):
            optimizer.load_state_dict(copy.deepcopy(source.state_dict()))
        backward(model)
        optimizer.step()
        assert optimizer.state[model.stem.weight]["exp_avg"].to_local().shape == (3, WIDTH)


def adam(params):
    return torch.optim.Adam(params, eps=1e-3)


def assert_steps_on_local_shards(twins):
    """The first step after a change may gather. The next ones must not."""
    twins.train(backward, steps=2)
    twins.zero_grad()
    twins.run(backward)
    with mock.patch.object(ShardedTensor, "_gather") as gather:
        twins.step()
    gather.assert_not_called()
    twins.assert_same()


@pytest.mark.parametrize("broadcasts", [False, True])
@on_ranks
def test_torch_cuts_a_full_state_as_it_loads_it(broadcasts):
    twins = Twins(Stack, by_block(), adam)
    twins.train(backward, steps=1)
    full = get_optimizer_state_dict(twins.reference, twins.optimizers[0])
    twins.zero_grad()
    twins.optimizers[1] = optimizer = adam(twins.model.parameters())
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcasts)
    set_optimizer_state_dict(twins.model, optimizer, copy.deepcopy(full), options=options)
    for param, state in optimizer.state.items():
        assert state["exp_avg"].to_local().shape == param.to_local().shape
    assert_steps_on_local_shards(twins)


@on_ranks
def test_loaded_state_of_a_scalar_is_sharded_too():
    def build():
        model = Flow(lambda m, x: m.stack(x) * m.scale, stack=Stack())
        model.scale = nn.Parameter(torch.tensor(2.0))
        return model

    twins = Twins(build, by_block(), adam)
    twins.train(backward, steps=1)
    twins.optimizers[1].load_state_dict(copy.deepcopy(twins.optimizers[0].state_dict()))
    assert_steps_on_local_shards(twins)


@on_ranks
def test_state_follows_a_flattened_parameter_that_is_cut_anew():
    twins = Twins(Stack, by_block(flatten_parameters=True), adam)
    twins.train(backward, steps=1)
    twins.zero_grad()
    for model in twins:
        model.blocks[0].up.weight.requires_grad_(False)
        model.double().float()
    assert_steps_on_local_shards(twins)


class Momentum(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            if not self.state[param]:
                self.state[param]["average"] = param.new_full(param.shape, 0.01)
            param.sub_(self.state[param]["average"].lerp_(param.grad, 0.5), alpha=0.1)


@on_ranks
def test_state_that_a_step_makes_by_shape_is_sharded():
    assert_steps_on_local_shards(Twins(Stack, by_block(), Momentum))
