"""Forwards that the bare meta device can't run, or would count wrongly."""

import pytest
import torch
import torch.nn.functional as F
from support.models import Flow
from torch import nn

from composable_fsdp import plan

MB = 1 << 20


def planned(flow, *inputs, **options):
    model = Flow(flow, layer=nn.Linear(8, 8))
    return plan(model, **{"world_size": 2, "policy": None, "example_inputs": inputs, **options})


def attend(self, x, dropout):
    heads = self.layer(x)
    return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=dropout, is_causal=True)


@pytest.mark.parametrize(
    ("device", "dropout", "quadratic"), [("cuda", 0.1, False), ("cpu", 0.0, False), ("cpu", 0.1, True)]
)
def test_attention_keeps_its_matrix_only_where_the_device_would(device, dropout, quadratic):
    memory = planned(attend, torch.empty(1, 1, 2048, 8), dropout, device=device).memory
    assert (memory.activations > 2048 * 2048 * 4) == quadratic


def test_the_meta_device_gets_its_own_kernels_back():
    planned(attend, torch.empty(1, 1, 4, 8), 0.0)
    with pytest.raises(Exception, match="example inputs failed"):
        planned(attend, torch.empty(1, 1, 4, 9), 0.0)
    heads = torch.empty(1, 1, 4, 8, device="meta", requires_grad=True)
    assert "_Attention" not in F.scaled_dot_product_attention(heads, heads, heads).grad_fn.name()


@pytest.mark.parametrize("large", [False, True])
def test_a_branch_on_the_inputs_is_taken_as_it_would_be(large):
    def flow(self, x, mask):
        ones = torch.ones(4, dtype=torch.long, device=x.device)
        ones[1:] += mask[1:]
        return self.layer(x).repeat(MB if ones.sum() > 4 else 1, 1).exp()

    result = planned(flow, torch.empty(1, 8), torch.tensor([1, 0, 0, int(large)]))
    assert (result.memory.activations > MB) == large
    assert result.notes == ()


def test_a_branch_on_the_weights_is_guessed_and_said_to_be():
    def flow(self, x):
        hidden = self.layer(x)
        return hidden.clamp(-1, 1) if hidden.isinf().any() else hidden

    assert "taken to be zero" in planned(flow, torch.empty(1, 8)).notes[0]


def test_a_router_spreads_its_rows_over_all_experts():
    rows = []

    def flow(self, x):
        choice = self.layer(x).argmax(-1)
        parts = [x[choice == expert] for expert in range(4)]
        parts += [x[torch.where(choice == expert)[0]] for expert in range(4, 8)]
        rows.extend(map(len, parts))
        return [self.layer(part) for part in parts]

    assert "drawn evenly" in planned(flow, torch.empty(800, 8)).notes[0]
    assert sum(rows) == 800 and min(rows) > 50


def test_a_tensor_made_on_the_cpu_in_forward_counts():
    result = planned(lambda self, x: self.layer(x) * torch.ones(MB // 32, 8), torch.empty(1, 8))
    assert result.memory.activations >= 2 * MB


def test_a_weight_that_is_read_outside_its_unit_is_gathered_and_trained():
    result = planned(lambda self, x: x @ self.layer.weight, torch.empty(1, 8), policy={nn.Linear})
    assert result.traffic.gather == result.memory.optimizer // 2 == 8 * 8 * 4 // 2
    assert "outside their unit" in result.notes[0]


def test_the_loss_function_counts():
    result = planned(
        lambda self, x: self.layer(x), torch.empty(1, 8), loss_fn=lambda y: y.repeat(MB, 1).sum()
    )
    assert result.memory.activations >= 32 * MB


def test_parameters_that_the_inputs_do_not_reach_are_named():
    model = Flow(lambda self, x: self.text(x), text=nn.Linear(8, 8), vision=nn.Linear(8, 100))
    (note,) = plan(model, world_size=2, example_inputs=torch.empty(1, 8)).notes
    assert "900 trainable parameters, such as vision.weight" in note
    model.vision.requires_grad_(False)
    assert plan(model, world_size=2, example_inputs=torch.empty(1, 8)).notes == ()


@pytest.mark.parametrize(("length", "notes"), [(16, 0), (17, 1)])
def test_a_sequence_beyond_the_table_of_positions_is_noted(length, notes):
    model = Flow(lambda self, x: x + self.at(torch.arange(len(x), device=x.device)), at=nn.Embedding(16, 8))
    found = plan(model, world_size=2, example_inputs=torch.empty(length, 8)).notes
    assert ["sequence too long" in note for note in found] == [True] * notes
