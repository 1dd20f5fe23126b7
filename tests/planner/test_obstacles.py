"""A job that nothing makes fit is told why, and only of changes that it can make."""

import pytest
import torch
import torch.nn.functional as F
from support.models import Flow
from torch import nn

from composable_fsdp import MixedPrecision, plan

BFLOAT16 = MixedPrecision(param_dtype=torch.bfloat16)


def language_model(batch, classes=10_000, **options):
    def loss_fn(logits):
        logits = logits.flatten(0, 1)
        return F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))

    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, classes))
        inputs = torch.empty(batch, 4096, 16)
    return plan(model, world_size=4, example_inputs=inputs, loss_fn=loss_fn, **options)


def test_large_logits_are_named_and_a_chunked_loss_is_planned():
    planned = language_model(1)
    data = planned.to_dict(planned.peak_bytes // 10)
    (cause,), (remedy,) = data["obstacle"]["causes"], data["remedies"]
    assert (cause["largest"], cause["largest_bytes"]) == ("the logits", 3 * 4096 * 10_000 * 4)
    assert cause["shrinks_with"] == ["a chunked loss", "shorter or smaller samples"]
    assert (remedy["chunked_loss"], remedy["batch"], remedy["changes"]) == (True, None, {})
    assert 4096 * 16 * 4 < remedy["peak_bytes"] < planned.peak_bytes // 100


def test_a_chunked_loss_is_not_offered_as_a_way_to_fit_where_it_is_not_enough():
    assert language_model(1).to_dict("100kB")["remedies"] == []


def test_a_chunked_loss_is_not_added_to_changes_that_are_enough_without_it():
    with torch.device("meta"):
        blocks = [nn.Sequential(nn.Linear(16, 1000), nn.Tanh(), nn.Linear(1000, 16)) for _ in range(12)]
        model, inputs = nn.Sequential(*blocks, nn.Linear(16, 1000)), torch.empty(4096, 16)
    options = {"policy": lambda module: module in blocks, "loss_fn": lambda y: y.log_softmax(-1).sum()}
    planned = plan(model, world_size=2, example_inputs=inputs, **options)
    data = planned.to_dict(planned.peak_bytes // 3)
    assert data["logits_bytes"] > 0.1 * data["memory_limit"]
    assert (data["alternatives"][0]["changes"], data["remedies"]) == ({"recompute": True}, [])


def test_a_batch_of_one_is_offered_with_the_changes_that_it_needs():
    limit = language_model(1).peak_bytes - 1
    data = language_model(4).to_dict(limit)
    (remedy,) = (each for each in data["remedies"] if each["batch"])
    assert data["largest_batch"] == 0 and remedy["changes"]
    assert language_model(1, **remedy["changes"]).peak_bytes == remedy["peak_bytes"] <= limit


@pytest.mark.parametrize(
    ("batch", "precision", "ways"),
    [
        (1, BFLOAT16, ["shorter or smaller samples"]),
        (1, None, ["shorter or smaller samples", "computing in bfloat16"]),
        (2, BFLOAT16, ["a smaller batch", "shorter or smaller samples"]),
    ],
)
def test_what_is_done_already_is_not_advised(batch, precision, ways):
    model = Flow(lambda self, x: self.wide(x).tanh(), wide=nn.Linear(8, 100))
    planned = plan(model, world_size=2, example_inputs=torch.empty(batch, 4096, 8), mixed_precision=precision)
    (cause,) = planned.to_dict("1kB")["obstacle"]["causes"]
    assert (cause["kind"], cause["shrinks_with"]) == ("activations", ways)


@pytest.mark.parametrize(("policy", "unit"), [(None, "Sequential"), ({nn.Linear}, "0")])
def test_smaller_units_are_advised_only_where_a_policy_can_make_them(policy, unit):
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
    obstacle = plan(model, world_size=4, policy=policy).to_dict("1kB")["obstacle"]
    (cause,) = obstacle["causes"]
    assert (cause["kind"], cause["largest"]) == ("in_flight", unit)
    assert ("smaller units" in cause["shrinks_with"]) == (policy is None)
    leanest = plan(model, world_size=4, policy=policy, **obstacle["changes"])
    assert obstacle["changes"] == {"cpu_offload": True} and leanest.peak_bytes == obstacle["peak_bytes"]


def test_a_job_that_fits_gets_no_advice():
    data = language_model(1).to_dict("1GB")
    assert (data["remedies"], data["obstacle"]) == ([], None)
