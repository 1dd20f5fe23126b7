"""What programs do to parameters between steps."""

import copy
import functools
import io
import pickle
import time

import pytest
import torch
import torch.distributed as dist
from support.device import here
from support.models import WIDTH, Flow, Stack, backward, batch, by_block, by_name, linear
from support.ranks import on_ranks
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from composable_fsdp import ShardingError, ShardingStrategy, fully_shard, replicate
from composable_fsdp.testing import Twins, whole

WAYS = {
    "rows": by_block(),
    "flat": by_block(flatten_parameters=True),
    "no shard": by_block(strategy=ShardingStrategy.NO_SHARD),
    "replicate": replicate,
}
each_way = pytest.mark.parametrize("shard", WAYS.values(), ids=WAYS)


def swap_and_restore(model):
    backups = [param.data for param in model.parameters()]
    for param in model.parameters():
        param.data = param.data * 0
    model(batch())
    for param, backup in zip(model.parameters(), backups, strict=True):
        param.data = backup


def subtract(model):
    model.stem.weight.data -= 0.1 * model.head.weight.data


EDITS = [
    lambda m: m.stem.weight.clamp_(-0.1, 0.1),
    lambda m: m.stem.weight.data[2].zero_(),
    lambda m: m.stem.weight[:, 1].fill_(0.3),
    lambda m: m.stem.weight.__setitem__((slice(1, 5), 0), torch.arange(4.0)),
    lambda m: m.stem.weight.view(-1)[::2].mul_(0.5),
    lambda m: m.stem.weight.t().add_(torch.arange(6.0) / 10),
    lambda m: m.stem.weight.copy_(m.head.weight.t()),
    lambda m: m.stem.weight.masked_fill_(m.stem.weight.abs() < 0.1, 0),
    lambda m: m.stem.weight.div_(m.stem.weight.norm(dim=1, keepdim=True) + 1),
    lambda m: m.stem.weight.fill_diagonal_(1),
    lambda m: m.stem.weight.addmm_(torch.ones(WIDTH, 1), torch.ones(1, WIDTH), alpha=0.1),
    lambda m: setattr(m.head.bias, "data", torch.arange(6.0) / 6),
    lambda m: nn.init.normal_(m.blocks[0].up.weight, std=0.1),
    lambda m: nn.init.trunc_normal_(m.blocks[0].up.weight, std=0.1),
    lambda m: nn.init.orthogonal_(m.blocks[1].up.weight),
    lambda m: nn.init.eye_(m.head.weight),
    lambda m: nn.init.xavier_uniform_(m.blocks[1].down.weight[:3]),
    lambda m: m.blocks[1].down.reset_parameters(),
    lambda m: m.head.weight.add_(torch.randn_like(m.head.weight), alpha=0.01),
    lambda m: vector_to_parameters(parameters_to_vector(m.parameters()) * 0.9, m.parameters()),
    swap_and_restore,
    subtract,
]


@pytest.mark.transports("collectives")
@pytest.mark.slow
@each_way
@on_ranks(world=3)
def test_edits_in_place_reach_the_shards(shard):
    twins = Twins(lambda: Stack(2), shard)
    for index, edit in enumerate(EDITS):
        twins.run(backward if index % 2 else lambda model, rank: model(batch()))
        for model in twins:
            torch.manual_seed(index)
            with torch.no_grad():
                edit(model)
        twins.assert_same()  # before a later edit overwrites this one
        torch.testing.assert_close(*twins.run(lambda model, rank: model(batch()).detach()))
    twins.train(backward, steps=1)


@each_way
@on_ranks
def test_parameters_are_frozen_and_thawed(shard):
    def build():
        model = Stack()
        model.blocks[2].requires_grad_(False)
        return model

    twins = Twins(build, shard)
    for step in range(6):
        twins.train(backward, steps=1)
        for model in twins:
            for index, param in enumerate(model.parameters()):
                param.requires_grad_((index + step) % 3 != 0)


@pytest.mark.slow
@each_way
@on_ranks
def test_a_model_is_cast_after_sharding(shard):
    twins = Twins(Stack, shard, functools.partial(torch.optim.SGD, lr=0.1))
    params = list(twins.model.parameters())
    for cast in (
        nn.Module.double,
        lambda m: m.half().float(),
        lambda m: m.cpu().to(here()),
        lambda m: m.to(memory_format=torch.contiguous_format),
    ):
        twins.run(lambda model, rank: model(batch().to(model.stem.weight.dtype)).sum().backward())
        for model in twins:
            cast(model)
        twins.assert_same(atol=1e-2, rtol=1e-3)
        twins.train(lambda m, rank: m(batch().to(m.stem.weight.dtype)).square().mean().backward(), atol=1e-3)
    assert all(a is b for a, b in zip(params, twins.model.parameters(), strict=True))


@each_way
@on_ranks
def test_a_deep_copy_trains_by_itself(shard):
    twins = Twins(Stack, shard)
    twins.train(backward, steps=1)
    original, before = twins.model, whole(twins.model.stem.weight).clone()
    for pick in (lambda m: m, lambda m: m.blocks[1], lambda m: nn.Sequential(m.up, m.down)):
        twins.reference, twins.model = (copy.deepcopy(pick(model)) for model in twins)
        twins.optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in twins]
        twins.train(backward, steps=2)
    torch.testing.assert_close(whole(original.stem.weight), before, rtol=0, atol=0)


@pytest.mark.transports("collectives")
@pytest.mark.slow
@pytest.mark.parametrize(
    "average", [None, torch.optim.swa_utils.get_ema_multi_avg_fn(0.9)], ids=["swa", "ema"]
)
@each_way
@on_ranks
def test_an_averaged_copy(shard, average):
    twins = Twins(Stack, shard)
    copies = [torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=average) for model in twins]
    x = torch.ones(2, WIDTH)
    for _ in range(3):
        twins.train(backward, steps=1)
        for averaged, model in zip(copies, twins, strict=True):
            averaged.update_parameters(model)
        torch.testing.assert_close(copies[1](x), copies[0](x))


@on_ranks
def test_aliases_of_a_copy_still_reach_it_after_its_first_forward():
    model = by_block()(Stack())
    twin = copy.deepcopy(model)
    aliases = [param.data for param in twin.parameters()]
    twin(batch())
    torch._foreach_zero_(aliases)
    assert not twin(batch()).any()


@each_way
@on_ranks
def test_a_new_or_replaced_submodule_is_taken_on(shard):
    twins = Twins(Stack, shard)
    twins.train(backward, steps=1)
    for model in twins:
        torch.manual_seed(1)
        model.head = linear()
        model.blocks[0].up = nn.Sequential(linear(), model.blocks[0].up)
    twins.optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in twins]
    twins.train(backward)
    assert hasattr(twins.model.head.weight, "to_local") == hasattr(twins.model.stem.weight, "to_local")


@each_way
@on_ranks
def test_a_parameter_gets_another_shape(shard):
    twins = Twins(Stack, shard, functools.partial(torch.optim.SGD, lr=0.1))
    twins.train(backward, steps=1)
    twins.zero_grad()
    for model in twins:
        model.head.weight.data = model.head.weight.data[:3].clone()
        model.head.bias.data = torch.zeros(3)
    twins.train(backward)


@on_ranks
def test_weights_are_tied_after_sharding():
    twins = Twins(Stack, by_block())
    for model in twins:
        model.blocks[2].up.weight = model.blocks[0].up.weight
        model.head.weight = model.stem.weight
    twins.train(backward)


@on_ranks
def test_a_model_and_an_optimizer_that_have_trained_are_sharded():
    twins = Twins(Stack, lambda model: None, functools.partial(torch.optim.Adam, lr=0.01, eps=1e-3))
    losses = [model(torch.ones(2, WIDTH)).sum() for model in twins]
    for loss in losses:
        loss.backward(retain_graph=True)
    twins.step()
    by_block()(twins.model)
    twins.assert_same()
    twins.train(backward)
    assert twins.optimizers[1].state[twins.model.stem.weight]["exp_avg"].to_local().shape == (3, WIDTH)


@pytest.mark.transports("collectives")
@pytest.mark.slow
@each_way
@pytest.mark.parametrize(
    "change", [lambda model: model.double().float(), copy.deepcopy], ids=["cast", "copy"]
)
@on_ranks
def test_a_model_that_is_set_up_again_in_inference_mode_goes_on_to_train(change, shard):
    twins = Twins(Stack, shard)
    twins.reference, twins.model = map(change, twins)
    twins.optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in twins]
    torch.testing.assert_close(*twins.run(torch.inference_mode()(lambda model, rank: model(batch()))))
    twins.train(backward)


@on_ranks
def test_backward_through_a_graph_from_before_sharding_is_refused():
    model = linear()
    loss = model(batch()).sum()
    fully_shard(model)
    with pytest.raises(ShardingError, match="sharded between a forward and its backward"):
        loss.backward()


@on_ranks
def test_each_rank_saves_and_loads_its_own_optimizer_state_with_torch():
    twins = Twins(Stack, by_block(), functools.partial(torch.optim.Adam, lr=0.01, eps=1e-3))
    twins.train(backward, steps=1)
    file = io.BytesIO()
    torch.save(twins.optimizers[1].state_dict(), file)
    file.seek(0)
    twins.optimizers[1] = torch.optim.Adam(twins.model.parameters())
    twins.optimizers[1].load_state_dict(torch.load(file))
    twins.train(backward)


@on_ranks
def test_pickling_the_module_itself_is_refused():
    with pytest.raises(ShardingError, match="save_checkpoint"):
        pickle.dumps(fully_shard(Stack()))


@pytest.mark.parametrize("keep", [lambda grad: grad, lambda grad: grad.detach()], ids=["itself", "an alias"])
@each_way
@on_ranks
def test_a_gradient_that_is_kept_is_not_overwritten_by_later_steps(shard, keep):
    model = shard(Stack())
    backward(model)
    grad = model.head.bias.grad
    kept, values = keep(grad.to_local() if hasattr(grad, "to_local") else grad), whole(grad)
    before = kept.clone()
    del grad
    for _ in range(2):
        model.zero_grad()
        backward(model)
    assert torch.equal(kept, before) and not torch.equal(whole(model.head.bias.grad), values)


@on_ranks
def test_a_forward_waits_for_a_rank_that_is_late_with_its_step():
    twins = Twins(Stack, by_block())
    for step in range(7):
        twins.zero_grad()
        twins.run(backward)
        time.sleep(0.3 * twins.rank * (step == 5))  # by now the ranks follow their plan without a sync point
        twins.step()
    twins.assert_same()


@on_ranks
def test_a_step_waits_for_a_rank_that_still_reads_an_alias():
    aliases = []
    model = by_name()(Flow(lambda m, x: aliases.append(m.a.weight.detach()) or m.a(x), a=linear()))
    optimizer, before = torch.optim.SGD(model.parameters(), 1.0), whole(model.a.weight)
    backward(model)
    time.sleep(0.3 * (dist.get_rank() == 0))
    seen = aliases[0].clone()
    optimizer.step()
    torch.testing.assert_close(seen, before, rtol=0, atol=0)
    torch.testing.assert_close(aliases[0], whole(model.a.weight), rtol=0, atol=0)
