"""A parent and its child unit hold one weight, and compute in one copy of it."""

import functools

import pytest
import torch
from support.device import here
from support.models import Flow, backward, by_name, linear
from support.ranks import on_accelerators, on_ranks, on_wire, pooling_from
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from composable_fsdp._runtime.units.lookup import units_in
from composable_fsdp.testing import Twins


def both(m, x):
    return m.head(m.child(x).tanh())


def tied(flow=both):
    model = Flow(flow, child=linear(), head=linear())
    model.head.weight = model.child.weight
    return model


def uncounted(weight):
    weight[0].data.zero_()


def assigned(weight):
    weight.data = weight.data.clamp(-0.1, 0.1)


@pytest.mark.parametrize("edit", [uncounted, assigned])
@on_ranks
def test_the_child_sees_what_the_parent_has_written(edit):
    def flow(m, x):
        edit(m.head.weight)
        return both(m, x)

    Twins(lambda: tied(flow), by_name("child")).train(backward, steps=4)


@on_wire
def test_the_parent_sees_a_write_to_the_local_shard_before_the_child():
    def flow(m, x):
        (param,) = m.params
        with torch.no_grad():
            (param.to_local() if hasattr(param, "to_local") else param).clamp_(-0.1, 0.1)
        return both(m, x)

    def build():
        model = tied(flow)
        model.params = [model.child.weight]
        return model

    twins = Twins(build, by_name("child"))
    with torch.no_grad():
        want, got = twins.run(lambda model, rank: model(torch.ones(2, model.head.in_features)))
    torch.testing.assert_close(got, want)


@on_ranks
def test_an_edit_before_the_child_is_not_taken_for_an_uncounted_one():
    def flow(m, x):
        m.head.weight.data.clamp_(-0.1, 0.1)
        return both(m, x)

    backward(model := by_name("child")(tied(flow)))
    assert not any(weights.writes_unseen for unit in units_in(model) for weights in unit.weights)


@on_ranks
def test_the_child_may_be_recomputed_selectively():
    def flow(m, x):
        contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        return m.head(
            checkpoint(lambda x: m.child(x).tanh(), m.child(x), use_reentrant=False, context_fn=contexts)
        )

    Twins(lambda: tied(flow), by_name("child")).train(backward, steps=3)


@pytest.mark.parametrize("aside", ["child", "head"])
@on_accelerators
def test_either_may_run_on_a_side_stream(aside):
    def flow(m, x):
        main, side = torch.accelerator.current_stream(here()), torch.Stream(here())
        first, second = (m.child, m.head) if aside == "child" else (m.head, m.child)
        side.wait_stream(main)
        x.record_stream(side)
        with side:
            right = first(x)
        left = second(x)
        main.wait_stream(side)
        right.record_stream(main)
        return left * right

    Twins(lambda: tied(flow), by_name("child")).train(backward, steps=5)


@on_wire
def test_a_settled_step_reuses_the_weights_of_both():
    def note(module, args):
        seen.append((module.weight.data_ptr(), id(module.weight)))

    model, seen = by_name("child")(tied()), []
    for module in (model.child, model.head):
        module.register_forward_pre_hook(note)
    with pooling_from(float("inf")):
        for _ in range(4):
            backward(model)
    addresses, identities = zip(*seen, strict=True)
    assert addresses[::2] == addresses[1::2] and identities[-2:] == identities[-4:-2]


@on_wire
def test_the_copy_is_freed_once_both_have_resharded():
    model = by_name("0.child", "0", "1", "2")(nn.Sequential(tied(), linear(), linear()))
    buckets, copies = next(units_in(model[0].child)).handle.own, []
    model[2].register_forward_hook(lambda *_: copies.extend(bucket.full for bucket in buckets))
    backward(model)
    assert copies == [None]
