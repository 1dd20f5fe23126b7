"""Plans with offloaded inputs and optimizer state. `test_spending.py` holds them against real steps."""

import pytest
import torch
from support.models import Block, Flow, Stack
from torch import nn

from composable_fsdp import CPUOffload, ShardingError, checkpoint_module, plan

ONLY_OPTIMIZER = CPUOffload(offload_params=False, offload_optimizer=True)
DEPTH, ROWS, WIDTH = 8, 4096, 32
INPUT = 4 * ROWS * WIDTH


def planned(model=None, rows=ROWS, **options):
    model = model or Stack(DEPTH, WIDTH, WIDTH)
    return plan(model, world_size=2, example_inputs=torch.empty(rows, WIDTH), policy={Block}, **options)


def test_offloaded_inputs_are_on_the_host_and_activations_do_not_grow_with_depth():
    deep = planned(recompute=True, offload_inputs=True)
    shallow = planned(Stack(3, WIDTH, WIDTH), recompute=True, offload_inputs=True)
    assert deep.memory.activations == shallow.memory.activations
    assert deep.host.total == deep.host.activations == (DEPTH - 1) * INPUT
    assert "on the host" in str(deep) and "offloaded inputs" in str(deep)


def test_a_model_that_recomputes_or_offloads_already_is_planned_so():
    def model(**options):
        return checkpoint_module(Stack(DEPTH, WIDTH, WIDTH), policy={Block}, **options)

    expected = planned(recompute=True, offload_inputs=True).memory
    assert planned(model(offload=True)).memory == planned(model(), offload_inputs=True).memory == expected
    assert planned(model(offload=True), device="cpu").memory == planned(model(), device="cpu").memory


class Branching(Block):
    def forward(self, x, count):
        return super().forward(x).repeat(int(count), 1)[: len(x)].tanh()


def test_an_offloaded_input_keeps_its_value_for_the_recomputation():
    def flow(self, x):
        for block in self.blocks:
            x = block(x, torch.full((), 2, device=x.device))
        return x

    model = Flow(flow, blocks=nn.ModuleList(Branching(WIDTH) for _ in range(3)))
    result = planned(model, recompute=True, offload_inputs=True)
    assert result.notes == () and result.host.activations == INPUT + 2 * 8


def test_offloaded_state_is_on_the_host_and_only_parts_of_it_on_the_device():
    plain, offloaded = planned(), planned(cpu_offload=ONLY_OPTIMIZER)
    assert offloaded.host.total == offloaded.host.optimizer == plain.memory.optimizer
    assert 0 < offloaded.memory.optimizer <= 3 * plain.memory.optimizer / 16
    assert offloaded.peak_bytes == plain.peak_bytes - plain.memory.optimizer
    assert offloaded.traffic == plain.traffic and "offloaded optimizer state" in str(offloaded)


def test_the_advice_offloads_inputs_where_recomputation_is_not_enough():
    limit = planned(recompute=True).peak_bytes - 3 * INPUT
    (way,) = planned().alternatives(limit)
    assert way.changes == {"recompute": True, "offload_inputs": True}
    assert planned(**way.changes).peak_bytes == way.peak_bytes <= limit
    assert "recomputation, offloaded inputs" in planned().table(limit)


def test_the_advice_offloads_the_state_alone_where_that_is_enough():
    plain = planned(rows=2)
    limit = plain.peak_bytes - plain.memory.optimizer // 2
    first, second, *_ = plain.alternatives(limit)
    assert (first.changes, second.changes) == ({"offload_optimizer": True}, {"cpu_offload": True})
    assert planned(rows=2, **first.changes).peak_bytes == first.peak_bytes <= limit
    assert planned(rows=2, cpu_offload=ONLY_OPTIMIZER).peak_bytes == first.peak_bytes
    assert "offloaded optimizer state" in plain.table(limit)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload_inputs": True}, "Plan with recompute too"),
        ({"offload_inputs": "yes", "recompute": True}, "offload_inputs must be"),
        ({"offload_inputs": True, "recompute": True, "device": "cpu"}, "this plan is for the CPU"),
        ({"cpu_offload": ONLY_OPTIMIZER, "device": "cpu"}, "this plan is for the CPU"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ShardingError, match=message):
        planned(**options)
