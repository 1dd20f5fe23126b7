"""A weight that a program keeps from a forward is the parameter: each shows the other's writes.

Each program runs on a plain model and on a sharded one, and returns the values that it has seen.
"""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from support.models import Flow, by_name
from support.ranks import keeping_weights, on_ranks, on_wire
from support.spy import spy
from torch import nn

from composable_fsdp import (
    MixedPrecision,
    RankMismatchError,
    ShardingStrategy,
    full_state_dict,
    fully_shard,
    join,
    load_checkpoint,
    no_sync,
    save_checkpoint,
    summon_full_params,
)
from composable_fsdp.testing import whole


class Sums(nn.Module):
    """Every gradient is 1, on all ranks. `flow` runs at the start of a forward."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.ones(2, 2, 2, 2)) for _ in "ab")
        self.kept, self.params = [], [self.a, self.b]
        self.flow = lambda module: None

    def forward(self, x):
        self.flow(self)
        return x + self.a.sum() + self.b.sum()


class Program:
    def __init__(self, memory_format, *, is_sharded):
        self.model = nn.Sequential(Sums().to(memory_format=memory_format), Sums())
        self.unit, self.is_sharded, self.seen = self.model[0], is_sharded, []
        if is_sharded:
            by_name("0", "1")(self.model)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.25, weight_decay=0.5, momentum=0.5)
        self.unit.flow = keep_latest

    def see(self, *tensors):
        self.seen += [whole(tensor).mean().item() for tensor in tensors]

    def forward(self):
        self.see(output := self.model(torch.zeros(())))
        return output

    def backward(self):
        self.forward().backward()

    def step(self):
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, steps=3):
        for _ in range(steps):
            self.backward()
            self.step()

    def inside(self, context):
        return context(self.model) if self.is_sharded else contextlib.nullcontext()


def keep_latest(module):
    module.kept[:] = [module.a]


def keep_first(module):
    module.kept = module.kept or [module.a]


@torch.no_grad()
def halve(tensor):
    tensor.mul_(0.5)


def an_edit_before_clipping(p):
    p.backward()
    halve(p.unit.kept[0])
    nn.utils.clip_grad_norm_(p.model.parameters(), 1.0)
    p.step()


def a_write_to_the_parameter_in_its_own_forward(p):
    p.unit.flow = lambda module: halve(module.params[0])
    p.train()


def a_write_to_the_parameters_data_in_its_own_forward(p):
    p.unit.flow = lambda module: halve(module.params[0].data)
    p.train()


def an_assignment_to_the_parameter_in_its_own_forward(p):
    p.unit.flow = lambda module: setattr(module.params[0], "data", module.a.data * 0.5)
    p.train()


def an_edit_through_kept_data(p):
    p.unit.flow = lambda module: module.kept.append(module.a.data)
    for _ in range(3):
        p.train(1)
        halve(p.unit.kept[0])


def edits_of_the_first_weight_in_later_forwards(p):
    p.unit.flow = lambda module: (keep_first(module), halve(module.kept[0]))
    p.train()


def edits_of_the_first_weights_data_in_later_forwards(p):
    p.unit.flow = lambda module: (keep_first(module), halve(module.kept[0].data))
    p.train()


def edits_through_weights_of_two_forwards(p):
    p.unit.flow = lambda module: module.kept.extend([module.a, module.b][: 1 + bool(module.kept)])
    (p.forward() + p.forward()).backward()
    for weight in p.unit.kept:
        halve(weight)
    p.step()


def two_assignments_to_its_data(p):
    p.backward()
    (weight,) = p.unit.kept
    weight.data = weight.data * 0.5
    weight.data = weight.data + 1


def assignments_in_later_forwards(p):
    def flow(module):
        module.a.data = module.a.data * 0.5
        keep_first(module)

    p.unit.flow = flow
    p.train()
    p.see(*p.unit.kept)


def steps_in_the_gradients_hooks(p):
    optimizers = {param: torch.optim.SGD([param], lr=0.5) for param in p.model.parameters()}
    for param in optimizers:
        param.register_post_accumulate_grad_hook(lambda param: optimizers[param].step())
    p.backward()
    p.see(*p.unit.kept)
    halve(p.unit.kept[0])


def a_write_to_summoned_parameters(p):
    p.backward()
    with p.inside(summon_full_params):
        halve(p.unit.a)
    p.see(*p.unit.kept)
    halve(p.unit.kept[0])


def an_edit_before_a_step_in_join(p):
    with p.inside(join):
        p.backward()
        halve(p.unit.kept[0])
        p.step()


def an_edit_before_a_cast(p):
    p.train(1)
    halve(p.unit.kept[0])
    p.model.double()


def an_edit_before_arithmetic(p):
    p.train(1)
    halve(p.unit.kept[0])
    a = p.unit.a.detach()
    p.see(a * 3, a.sum(), *torch._foreach_mul([a], 3), *torch._foreach_norm([a]), torch.zeros_like(a).add_(a))


def an_edit_before_arithmetic_while_its_unit_is_gathered(p):
    p.model[1].flow = keep_latest
    p.forward()
    halve(p.model[1].kept[0])
    p.see(p.model[1].a.detach().sum())


def an_edit_before_a_read_outside_its_unit(p):
    p.train(1)
    halve(p.unit.kept[0])
    p.see(p.unit.a * 3)


def an_own_edit_that_is_undone_after_a_write_to_another_unit(p):
    def flow(module):
        module.a.data.add_(dist.get_rank())
        halve(p.model[1].a)
        module.a.data.sub_(dist.get_rank())

    p.unit.flow = flow
    p.train()


def an_edit_before_one_rank_looks_at_its_shards(p):
    p.train(1)
    halve(p.unit.kept[0])
    if dist.get_rank() == 0:
        p.model.state_dict()
        p.unit.a.detach().clone()
    dist.barrier()


def an_edit_before_a_copy(p):
    p.train(1)
    halve(p.unit.kept.pop())
    p.see(copy.deepcopy(p.model)[0].a)


def an_edit_between_unsynced_micro_batches(p):
    squares = []
    p.unit.flow = lambda module: (keep_latest(module), squares.append(module.a.square().sum()))
    with p.inside(no_sync):
        (p.forward() + squares.pop()).backward()  # It gathers the unit again, and leaves it gathered.
    halve(p.unit.kept[0])
    p.backward()
    p.step()


PROGRAMS = [
    an_edit_before_clipping,
    a_write_to_the_parameter_in_its_own_forward,
    a_write_to_the_parameters_data_in_its_own_forward,
    an_assignment_to_the_parameter_in_its_own_forward,
    an_edit_through_kept_data,
    edits_of_the_first_weight_in_later_forwards,
    edits_of_the_first_weights_data_in_later_forwards,
    edits_through_weights_of_two_forwards,
    two_assignments_to_its_data,
    assignments_in_later_forwards,
    steps_in_the_gradients_hooks,
    a_write_to_summoned_parameters,
    an_edit_before_a_step_in_join,
    an_edit_before_a_cast,
    an_edit_before_arithmetic,
    an_edit_before_arithmetic_while_its_unit_is_gathered,
    an_edit_before_a_read_outside_its_unit,
    an_edit_before_one_rank_looks_at_its_shards,
    an_own_edit_that_is_undone_after_a_write_to_another_unit,
    an_edit_before_a_copy,
    an_edit_between_unsynced_micro_batches,
]


def seen_by(run, memory_format, *, is_sharded):
    run(program := Program(memory_format, is_sharded=is_sharded))
    program.see(*program.model.parameters())
    return program.seen


@pytest.mark.parametrize("run", PROGRAMS, ids=lambda run: run.__name__)
@on_ranks
def test_a_program_sees_the_values_that_one_process_would(run):
    with keeping_weights():
        for memory_format in (torch.contiguous_format, torch.channels_last):
            want = seen_by(run, memory_format, is_sharded=False)
            assert seen_by(run, memory_format, is_sharded=True) == pytest.approx(want)


@on_wire
def test_an_edit_through_a_weight_that_lacks_an_assignment_is_refused():
    program = Program(torch.contiguous_format, is_sharded=True)
    program.backward()
    program.unit.a.data = program.unit.a.data * 3
    halve(program.unit.kept[0])
    with pytest.raises(RankMismatchError, match=r"0\.a was edited through a weight that was kept"):
        program.backward()


@pytest.mark.parametrize("in_forward", [False, True])
@on_ranks
def test_a_write_to_the_local_shard_is_refused_before_an_edit_has_reached_it(in_forward):
    program = Program(torch.contiguous_format, is_sharded=True)
    if in_forward:
        program.unit.flow = lambda module: halve(module.a)
    with pytest.raises(RankMismatchError, match=r"edited 0\.a, and its shard was then changed"):
        loss = program.forward()
        if not in_forward:
            halve(program.unit.kept[0])
        halve(program.unit.a.to_local())
        loss.backward()


@on_ranks
def test_a_checkpoint_has_an_edit_that_had_not_reached_the_shards(tmp_path):
    program, loaded = (Program(torch.contiguous_format, is_sharded=True) for _ in range(2))
    program.unit.flow = lambda module: halve(module.a)
    program.forward()
    save_checkpoint(tmp_path / "saved", program.model, program.optimizer)
    load_checkpoint(tmp_path / "saved", loaded.model, loaded.optimizer)
    assert whole(loaded.unit.a).eq(0.5).all()


@on_ranks
def test_an_edit_leaves_the_local_shard_beside_it_writable():
    program = Program(torch.contiguous_format, is_sharded=True)
    program.unit.flow = lambda module: halve(module.a)
    loss = program.forward()
    halve(program.unit.b.to_local())
    loss.backward()
    assert whole(program.unit.a).eq(0.5).all() and whole(program.unit.b).eq(0.5).all()


@on_ranks
def test_an_edit_between_two_writes_in_one_forward_is_refused():
    def flow(module):
        program.model[1].a.data.add_(1)
        halve(module.a)
        module.params[1].data.add_(1)

    program = Program(torch.contiguous_format, is_sharded=True)
    program.unit.flow = flow
    with pytest.raises(RankMismatchError, match=r"0\.a was edited .* between two writes"):
        program.train(1)
    assert full_state_dict(program.model, rank0_only=False)["0.b"].eq(2).all()


@pytest.mark.parametrize("editors", [{0}, {0, 1}])
@on_ranks
def test_a_load_follows_an_edit_of_a_replicas_cast_weight(editors):
    precision = MixedPrecision(param_dtype=torch.bfloat16)
    model = fully_shard(Sums(), strategy=ShardingStrategy.NO_SHARD, mixed_precision=precision)
    with torch.no_grad():
        model.flow = lambda module: dist.get_rank() in editors and halve(module.a)
        model(torch.zeros(()))
        model.flow = lambda module: None
        model.load_state_dict({name: torch.full((2, 2, 2, 2), 2.0) for name in "ab"})
        assert model(torch.zeros(())).item() == 64
        model.flow = lambda module: halve(module.a)
        model(torch.zeros(()))
        model.a.add_(1)
    assert whole(model.a).eq(2).all()


@on_wire
def test_steps_in_hooks_refresh_a_kept_weight_once():
    model, kept = nn.Sequential(*(Sums() for _ in range(6))), []
    model[0].flow = lambda module: kept.append(module.a)
    by_name("0")(model)
    optimizers = {param: torch.optim.SGD([param], lr=0.5) for param in model.parameters()}
    for param in optimizers:
        param.register_post_accumulate_grad_hook(lambda param: optimizers[param].step())
    with keeping_weights():
        for _ in range(5):
            with spy(model) as sent:
                model(torch.zeros(())).backward()
    assert sent.checks < len(optimizers) / 2
    torch.testing.assert_close(kept[0].detach().cpu(), whole(model[0].a))


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("editor", ["parent", "child"])
@on_ranks
def test_units_with_a_tied_weight_see_each_others_edits_in_one_forward(editor, keeps):
    def flow(module, x):
        if keeps:
            module.kept = module.kept or [module.a]
        if editor == "parent":
            halve(module.a.data)
        return module.child(x) + module.a.sum()

    def seen_with(shard):
        model = Flow(flow, child=Sums(), kept=[])
        model.a = model.child.a
        model.child.flow = lambda module: editor == "child" and halve(module.a.data)
        optimizer, seen = torch.optim.SGD(shard(model).parameters(), lr=0.25), []
        for _ in range(3):
            (output := model(torch.zeros(()))).backward()
            optimizer.step()
            seen += [output.item(), whole(model.a).mean().item()]
        return seen

    with keeping_weights():
        assert seen_with(by_name("child")) == pytest.approx(seen_with(lambda model: model))


def replicated_with_a_cast(*names):
    precision = MixedPrecision(param_dtype=torch.bfloat16)
    return by_name(*names, strategy=ShardingStrategy.NO_SHARD, mixed_precision=precision)


@on_ranks
def test_an_edit_that_is_undone_leaves_a_replicas_weight_its_precision():
    def flow(module, x):
        before = module.a.detach().clone()
        module.a.data.add_(1)
        output = module.child(x)
        module.a.data.copy_(before)
        return output

    model = Flow(flow, child=Sums())
    model.a = model.child.a
    nn.init.constant_(model.a, 1.001)
    replicated_with_a_cast("child")(model)(torch.zeros(())).backward()
    assert whole(model.a).eq(1.001).all()


@pytest.mark.parametrize("restores", [False, True])
@on_ranks
def test_replicas_that_edit_their_own_rows_must_be_equal_after_a_write(restores):
    model = replicated_with_a_cast()(Sums())
    model.flow = lambda module: halve(module.a[dist.get_rank()])
    with torch.no_grad():
        model(torch.zeros(()))
        model.a.fill_(4) if restores else model.a.mul_(4)
    with contextlib.nullcontext() if restores else pytest.raises(RankMismatchError, match="different values"):
        model(torch.zeros(())).backward()
    assert not restores or whole(model.a).eq(2).all()


@on_ranks
def test_backward_may_edit_a_weight_while_the_program_holds_a_state_dict():
    class Halves(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.weight = weight
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            halve(ctx.weight.data)
            return grad, None

    model = Flow(lambda module, x: Halves.apply(x, module.child.a) + module.child(x), child=Sums())
    state = by_name()(model).state_dict()
    model(torch.zeros(())).backward()
    assert whole(state["child.a"]).eq(0.5).all()
