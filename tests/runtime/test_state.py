"""The runtime's activity and access, also after an exception."""

import threading

import pytest
import torch
import torch.distributed as dist
from support.device import placed
from support.models import Stack, backward, by_block
from support.ranks import on_ranks, on_wire
from support.spy import runtime_of

from composable_fsdp import MixedPrecision, RankMismatchError, fully_shard
from composable_fsdp._runtime.runtime import Activity
from composable_fsdp._runtime.step.handle import Access
from composable_fsdp._runtime.units.lookup import units_in
from composable_fsdp._runtime.units.param import managed_of


class Scripted(torch.optim.SGD):
    """Calls `script` before and after its base class's step."""

    def __init__(self, params, script):
        torch.optim.SGD([torch.zeros(1)])  # The base class gets hooks only once it has an instance.
        super().__init__(params, lr=0.1)
        self.script = script

    def step(self):
        self.script()
        super().step()
        self.script()


def interrupt(error):
    def script():
        raise error

    return script


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@on_ranks
def test_a_step_that_raises_is_over_at_once(error):
    low = MixedPrecision(param_dtype=torch.bfloat16, keep_low_precision_grads=True)
    model = by_block(mixed_precision=low)(Stack())
    backward(model)
    try:
        Scripted(model.parameters(), interrupt(error)).step()
    except error:
        assert model.stem.weight.grad.dtype == torch.bfloat16  # Only an optimizer is shown a cast.
    else:
        pytest.fail("The step did not raise.")
    model.stem.weight.grad.mul_(1 + dist.get_rank())
    with pytest.raises(RankMismatchError, match="not made the same changes"):
        model.stem.weight.full_tensor()


@on_wire
def test_a_step_lasts_until_the_outermost_call_returns_and_other_threads_see_it():
    model, seen = by_block()(Stack()), []
    state = runtime_of(model).state

    def script():
        thread = threading.Thread(target=lambda: seen.append(state.activity))
        thread.start()
        thread.join()
        seen.append(state.activity)

    optimizer = Scripted(model.parameters(), interrupt(ValueError))
    backward(model)
    with pytest.raises(ValueError):
        optimizer.step()
    optimizer.script = script
    optimizer.step()
    assert seen == [Activity.STEPPING] * 4 and state.activity is Activity.TRAINING


@on_wire
def test_a_fill_that_raises_is_over_at_once():
    def init(module):
        assert runtime_of(model).state.materializing
        raise ValueError("on purpose")

    with torch.device("meta"):
        model = Stack()
    fully_shard(model, param_init_fn=init, **placed(model))
    with pytest.raises(ValueError, match="on purpose"):
        backward(model)
    assert runtime_of(model).state.activity is Activity.TRAINING


def test_an_alias_holds_writes_up_from_its_gather_until_it_is_dropped_or_they_are_allowed():
    model = fully_shard(torch.nn.Linear(2, 2))
    state = runtime_of(model).residents

    def write():
        runtime_of(model).before_write("weight", [managed_of(model.weight)], counted=False)

    def gather():
        next(units_in(model)).handle.unshard("a test")

    for change, access in [
        (write, Access.WRITABLE),
        (lambda: state.note_sync(aliased=True, gathered=False), Access.READ),
        (lambda: state.note_sync(aliased=True, gathered=True), Access.ALIASED),
        (gather, Access.ALIASED),
        (lambda: state.note_sync(aliased=True, gathered=False), Access.ALIASED),
        (lambda: state.note_sync(aliased=False, gathered=True), Access.READ),
        (write, Access.WRITABLE),
        (gather, Access.READ),
    ]:
        change()
        assert state.access is access
