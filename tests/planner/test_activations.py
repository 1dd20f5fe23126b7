"""Each activation is put down to the module that made it."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support.models import Flow, Stack
from torch import nn

from composable_fsdp import plan

ROWS, CLASSES = 1024, 4000


def sizes(planned):
    return {each.module: each.bytes for each in planned.activations}


@pytest.mark.parametrize("recompute", [False, True])
def test_the_modules_add_up_to_all_activations(recompute):
    planned = plan(Stack(depth=4), world_size=2, example_inputs=torch.empty(ROWS, 6), recompute=recompute)
    found = [each.bytes for each in planned.activations]
    assert sum(found) == planned.memory.activations
    assert found == sorted(found, reverse=True)


def test_like_layers_count_together():
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(10)))
    model = Flow(lambda self, x: self.layers(x), layers=layers)
    planned = plan(model, world_size=2, example_inputs=torch.empty(ROWS, 8))
    first = planned.activations[0]
    assert (first.module, first.kind, first.shape, first.dtype) == (
        "layers.*.*",
        "Tanh",
        (ROWS, 8),
        "float32",
    )
    assert first.bytes >= 10 * ROWS * 8 * 4
    assert sizes(planned)["inputs"] == ROWS * 8 * 4
    assert "layers.*.* (Tanh)" in str(planned)


class Wasteful(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.repeat(100, 1, 1).sum(0)


def test_what_backward_makes_belongs_to_the_module_whose_forward_it_follows():
    middle = Flow(lambda self, x: Wasteful.apply(x))
    model = Flow(
        lambda self, x: self.b(self.middle(self.a(x))), a=nn.Linear(8, 8), middle=middle, b=nn.Linear(8, 8)
    )
    first = plan(model, world_size=2, example_inputs=torch.empty(ROWS, 8)).activations[0]
    assert (first.module, first.shape) == ("middle", (100, ROWS, 8))


def test_what_a_recomputation_makes_belongs_to_the_recomputed_module():
    block = Flow(
        lambda self, x: self.b(self.a(x).repeat(100, 1, 1).exp().sum(0)), a=nn.Linear(8, 8), b=nn.Linear(8, 8)
    )
    model = Flow(lambda self, x: self.block(x), block=block)
    options = {"example_inputs": torch.empty(ROWS, 8), "recompute": lambda module: module is block}
    planned = plan(model, world_size=2, **options)
    assert sizes(planned)["block"] > 0.9 * planned.memory.activations


def cross_entropy(logits):
    return F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))


@pytest.mark.parametrize(("loss_fn", "copies"), [(cross_entropy, 3), (torch.sum, 0)])
def test_the_logits_are_what_the_last_softmax_takes(loss_fn, copies):
    """The softmax within the model is larger, and is not taken for it."""

    def flow(self, x):
        return self.head(x + x.repeat(1, CLASSES // 7).softmax(-1)[:, :8])

    model = Flow(flow, head=nn.Linear(8, CLASSES))
    data = plan(model, world_size=2, example_inputs=torch.empty(ROWS, 8), loss_fn=loss_fn).to_dict()
    assert data["logits_bytes"] == copies * ROWS * CLASSES * 4


def test_without_inputs_none_are_listed():
    planned = plan(Stack(), world_size=2)
    assert planned.activations == () and "Largest activations" not in str(planned)


def test_a_dataclass_is_not_asked_for_its_attributes():
    @dataclasses.dataclass
    class Config:
        width: int
        table: torch.Tensor

        def __getattribute__(self, name):
            if name == "width":
                raise RuntimeError("each layer has its own")
            return super().__getattribute__(name)

    model = Flow(lambda self, x: self.layer(x) * self.config.table, layer=nn.Linear(8, 8))
    model.config = Config(8, torch.ones(ROWS, 8))
    assert plan(model, world_size=2, example_inputs=torch.empty(1, 8)).activations[0].shape == (ROWS, 8)
