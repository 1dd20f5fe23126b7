"""Which of an optimizer's state is sharded for it, and which is left as it is."""

import copy

import torch
from support.models import WIDTH, Stack, backward, by_block
from support.ranks import on_wire
from torch import nn

from composable_fsdp import fully_shard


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
