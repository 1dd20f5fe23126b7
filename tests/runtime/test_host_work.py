"""What a settled step costs the host, counted in Python calls, and what it prepares only once."""

import copy
import functools
import sys

import pytest
import torch
import torch.distributed as dist
from support.device import here
from support.models import WIDTH, Stack, backward, batch, by_block, loss_of
from support.ranks import on_ranks, on_simulator, on_wire, shrunk_tuning
from support.spy import runtime_of, spy
from torch import nn

from composable_fsdp import MixedPrecision, ShardingStrategy, clip_grad_norm_, fsdp2, fully_shard, replicate
from composable_fsdp._runtime.units.lookup import units_in
from composable_fsdp._tensor import dispatch
from composable_fsdp.testing import Twins, whole

CALLS_FOR_A_UNIT, CALLS_FOR_A_PARAMETER = 260, {"ours": 9, "adapter": 10}
"""In the library's files and in torch's, above those of a plain model."""


def calls_of_a_step(api, units, parameters):
    blocks = (nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(parameters))) for _ in range(units))
    model, calls = nn.Sequential(*blocks), []
    if api == "ours":
        fully_shard(model, policy={nn.Sequential}, mixed_precision=MixedPrecision(param_dtype=torch.bfloat16))
    elif api == "adapter":
        mesh = dist.device_mesh.init_device_mesh(here().type, (2,))
        for module in (*model, model):
            fsdp2.fully_shard(module, mesh=mesh)
    if api:
        runtime_of(model).residents.has_side_streams = False  # An earlier test may have used one.
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step():
        loss_of(model(torch.ones(2, 8))).backward()
        clip_grad_norm_(model, 1.0) if api == "ours" else nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        model.zero_grad()

    with torch.autograd.set_multithreading_enabled(False):
        for _ in range(5):
            step()
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(None))
        try:
            step()
        finally:
            sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("parameters", [2, 200])
@pytest.mark.parametrize("api", ["ours", "adapter"])
@on_simulator
def test_the_calls_for_each_unit_keep_to_a_budget(api, parameters):
    with torch.accelerator.device_index(here().index), shrunk_tuning(message_bytes=0, bucket_bytes=1 << 20):
        plain, sharded = (
            calls_of_a_step(name, 3, parameters) - calls_of_a_step(name, 2, parameters)
            for name in (None, api)
        )
    assert sharded - plain <= CALLS_FOR_A_UNIT + CALLS_FOR_A_PARAMETER[api] * parameters


@pytest.mark.tuning("shrunk")
@on_wire
def test_large_and_small_parameters_of_a_unit_share_a_bucket():
    twins = Twins(Stack, by_block())
    (bucket,) = next(units_in(twins.model.blocks[0])).handle.own
    assert [len(run.layout.cuts) for run in bucket.spec.layout.runs] == [1, 1, 4]
    twins.train(backward)


@on_ranks
def test_gradients_are_used_again_unless_the_program_keeps_one():
    model = by_block()(Stack())
    weight, identities = model.blocks[0].up.weight, []
    for _ in range(2):
        model.zero_grad()
        backward(model)
        identities.append(id(weight.grad))
    assert identities[0] == identities[1]
    kept, want = weight.grad, whole(weight.grad)
    model.zero_grad()
    loss_of(model(2 * batch())).backward()
    assert weight.grad is not kept
    assert torch.equal(whole(kept), want)


@pytest.mark.parametrize("foreach", [False, True])
@on_ranks
def test_clipping_and_an_elementwise_optimizer_dispatch_nothing_after_the_first_step(foreach):
    model, seen = by_block()(nn.Sequential(Stack(), nn.Linear(WIDTH, 1))), []
    optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)
    for _ in range(2):
        backward(model)
        dispatch.observers.append(lambda func, *_, found=seen: found.append(func))
        try:
            clip_grad_norm_(model, 0.1)
            optimizer.step()
        finally:
            dispatch.observers.pop()
        first, seen = seen, []
    assert not first
    assert all(state["step"] == 2 for state in optimizer.state.values())


@pytest.mark.parametrize("shard", [fully_shard, replicate])
@on_ranks
def test_a_gradient_that_was_taken_off_its_buffer_is_not_used_again(shard):
    twins, kept = Twins(Stack, shard), {}
    for _ in range(3):
        twins.zero_grad()
        twins.run(backward)
        for model in twins:
            kept[model] = model.head.weight.grad.data
            model.head.weight.grad.data = kept[model].clamp(-0.01, 0.01)
        twins.step()
        twins.assert_same()


@on_ranks
def test_a_step_uses_the_state_that_its_closure_has_loaded():
    twins = Twins(Stack, by_block())
    twins.train(backward, steps=1)
    saved = [copy.deepcopy(optimizer.state_dict()) for optimizer in twins.optimizers]
    twins.train(backward, steps=2)
    for optimizer, state in zip(twins.optimizers, saved, strict=True):
        optimizer.step(functools.partial(optimizer.load_state_dict, state))
    twins.assert_same()


@on_ranks
def test_a_step_hook_may_give_the_closure():
    twins, calls = Twins(Stack, by_block()), []
    closure = functools.partial(calls.append, None)
    twins.optimizers[1].register_step_pre_hook(lambda _, args, kwargs: (args, {**kwargs, "closure": closure}))
    twins.train(backward)
    assert len(calls) == 3


@on_ranks
def test_an_ignored_parameter_may_get_its_first_gradient_at_another_step_on_each_rank():
    model = Stack()
    model.own = own = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.AdamW(fully_shard(model, ignored_params=[own]).parameters())
    for step in range(4):
        backward(model)
        own.grad = torch.ones(2) if step > dist.get_rank() else None
        optimizer.step()
    backward(model)
    assert optimizer.state[own]["step"] == 3 - dist.get_rank()


@on_wire
def test_writes_to_unsharded_parameters_after_a_backward_need_no_sync_point_each():
    model = by_block(strategy=ShardingStrategy.NO_SHARD)(Stack(4))
    backward(model)
    with spy(model) as sent, torch.no_grad():
        for param in model.parameters():
            param.mul_(0.5)
    assert sent.checks <= 1
