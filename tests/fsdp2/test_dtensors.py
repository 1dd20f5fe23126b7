"""Parameters, gradients, optimizer state and norms are DTensors to the program."""

import copy
import functools
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from support.adapter import Even, by_blocks, by_columns, seeded, sharded, world
from support.models import backward, batch, loss_of
from support.ranks import on_ranks, on_wire
from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable import replicate
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from composable_fsdp import fsdp2, load_checkpoint, save_checkpoint
from composable_fsdp.testing import Twins, whole

either_way = pytest.mark.parametrize("columns", [None, by_columns])


adamw = functools.partial(torch.optim.AdamW, eps=1e-3)


def stepped(columns, optimizer=adamw):
    twins = Twins(Even, by_blocks(shard_placement_fn=columns), optimizer)
    twins.train(backward, 1)
    return twins


def like(tensor, values):
    return distribute_tensor(values.detach().clone(), tensor.device_mesh, tensor.placements)


@either_way
@on_ranks
def test_each_has_the_attributes_of_a_dtensor(columns):
    twins = stepped(columns)
    plain, ours = (
        [model.head.weight, model.head.weight.grad, optimizer.state[model.head.weight]["exp_avg"]]
        for model, optimizer in zip(twins, twins.optimizers, strict=True)
    )
    for want, got in zip(plain, ours, strict=True):
        assert isinstance(got, DTensor) and got.device_mesh == world()
        assert got.placements == got._spec.placements == (Shard(1 if columns else 0),)
        assert_close(got.to_local(), like(got, want).to_local())
        assert got._local_tensor.data_ptr() == got.to_local().data_ptr() and got.to_local().is_contiguous()
        assert_close(got.redistribute(placements=[Replicate()]).to_local(), want)
        assert_close(got.detach().redistribute(world(), [Shard(1)]).full_tensor(), want)
        for derived in (lambda t: t.t(), lambda t: t.double() * 2, torch.norm, lambda t: t[0].max() + 1):
            assert isinstance(derived(got), DTensor)
            assert_close(derived(got).full_tensor(), derived(want))
    assert isinstance(ours[0], nn.Parameter)


@either_way
@on_ranks
@torch.no_grad()
def test_arithmetic_with_real_dtensors_works_from_both_sides(columns):
    with torch.enable_grad():
        twins = stepped(columns)
    want, got = twins.reference.head.weight, twins.model.head.weight
    other = want.flip(0)
    for real in (like(got, other), distribute_tensor(other, world(), [Replicate()])):
        for operation in (torch.add, torch.matmul, lambda a, b: torch._foreach_mul([a], [b])[0]):
            assert_close(operation(got, real).full_tensor(), operation(want, other))
            assert_close(operation(real, got).full_tensor(), operation(other, want))
        assert got.sub_(real, alpha=0.5) is got
        want.sub_(other, alpha=0.5)
        torch._foreach_lerp_([got], [real], 0.25)
        want.lerp_(other, 0.25)
    average = like(got, other)
    torch._foreach_lerp_([average], [got], 0.5)
    assert_close(average.full_tensor(), other.lerp(want, 0.5))
    got.grad, want.grad = like(got, other), other.clone()
    twins.step()
    twins.assert_same()


@either_way
@on_ranks
def test_a_penalty_may_use_a_real_dtensor_or_the_local_part(columns):
    twins = Twins(Even, by_blocks(shard_placement_fn=columns))
    start = twins.reference.head.weight.detach().flip(0)

    def work(model, rank):
        weight, stem = model.head.weight, model.stem.weight
        is_sharded = isinstance(weight, DTensor)
        penalty = (weight - (like(weight, start) if is_sharded else start)).square().sum()
        local = (stem.to_local() if is_sharded else stem).square().sum()
        (loss_of(model(batch())) + (penalty.full_tensor() if is_sharded else penalty) + local).backward()

    twins.train(work, 2)


@on_wire
def test_a_whole_whose_gradient_is_partial_is_summed():
    model = sharded(seeded())
    weight = model.head.weight
    (weight.full_tensor(grad_placements=[Partial()]) * (dist.get_rank() + 1)).sum().backward()
    assert_close(whole(weight.grad), torch.full((6, 6), 3.0))


@either_way
@on_ranks
def test_a_write_to_the_local_part_reaches_the_next_forward(columns):
    twins = Twins(Even, by_blocks(shard_placement_fn=columns, reshard_after_forward=False))
    x = batch()
    with torch.no_grad():
        twins.model(x)
        twins.model.head.weight.to_local().mul_(2)
        twins.reference.head.weight.mul_(2)
        assert_close(twins.model(x), twins.reference(x))


@pytest.mark.parametrize("foreach", [False, True])
@on_ranks
def test_a_norm_is_a_dtensor_and_also_a_plain_number(foreach, tmp_path):
    twins = Twins(Even, by_blocks())
    twins.run(backward)
    want, got = (nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=foreach) for model in twins)
    twins.assert_same()
    real = [like(param, param.grad.full_tensor()) for param in twins.model.parameters()]
    assert got.placements == nn.utils.get_total_norm(real, foreach=foreach).placements
    assert isinstance(got, DTensor) and type(got.full_tensor()) is torch.Tensor
    assert f"{got:.3f}" == f"{want:.3f}" and got.item() == pytest.approx(want.item())
    assert type(got * torch.ones(3)) is torch.Tensor
    assert_close((like(twins.model.head.weight, torch.ones(6, 6)) * got).full_tensor(), want.expand(6, 6))
    save_checkpoint(tmp_path / "saved", twins.model, extra=got, rank_extra=got)
    assert_close(load_checkpoint(tmp_path / "saved", twins.model).rank_extra, want)


@on_wire
def test_a_weight_that_meets_a_batch_gives_a_plain_tensor():
    model = sharded(seeded())
    assert type(nn.functional.linear(batch(), model.head.weight)) is type(model(batch())) is torch.Tensor


@pytest.mark.parametrize(
    "optimizer", [torch.optim.Adafactor, functools.partial(torch.optim.AdamW, fused=True, eps=1e-3)]
)
@on_ranks
def test_other_optimizers_step_on_columns(optimizer):
    stepped(by_columns, optimizer).train(backward, 1)


@pytest.mark.cpu_only("FSDP2 is the peer")
@either_way
@on_wire
def test_pickled_state_goes_to_fsdp2_and_back(columns):
    def through_a_file(state):
        torch.save(state, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    twins = stepped(columns)
    source = twins.model, twins.optimizers[1]
    for shard in (fsdp.fully_shard, fsdp2.fully_shard):
        model = sharded(seeded(Even, 1), shard, shard_placement_fn=columns)
        target = model, torch.optim.AdamW(model.parameters())
        for old, new in zip(source, target, strict=True):
            new.load_state_dict(through_a_file(old.state_dict()))
        source = target
    twins.model, twins.optimizers[1] = source
    twins.train(backward, 1)
    assert type(through_a_file(twins.model.head.weight)) is DTensor


DERIVED = [
    *(lambda t: t.view(-1), lambda t: t[:, :2], lambda t: t.t(), lambda t: t.unsqueeze(0), lambda t: t[1]),
    *(lambda t: t.mean(1), lambda t: t.norm(dim=1, keepdim=True), lambda t: torch.stack([t, t]).abs()),
    *(lambda t: t.pow(2).sum(), lambda t: t.sum(0), lambda t: t.mean(), torch.norm, lambda t: t.amax()),
    *(lambda t: sum(t.sum() * n for n in range(150)), lambda t: t.pow(2).sum().sqrt().double()),
    lambda t: t.sum().add_(t.sum()),
]


@on_ranks
def test_a_result_has_the_placements_and_the_local_tensor_that_fsdp2_would_give():
    ours = stepped(None).model.head.weight.grad
    theirs = like(ours, ours.full_tensor())
    for derive in DERIVED:
        got, want = derive(ours), derive(theirs)
        assert got.placements == want.placements
        rebuilt = DTensor.from_local(got.to_local(), world(), got.placements)
        assert_close(rebuilt.full_tensor(), want.full_tensor(), rtol=1e-4, atol=1e-4)
        assert_close(got.full_tensor(), want.full_tensor(), rtol=1e-4, atol=1e-4)


@on_wire
def test_a_partial_result_is_apart_from_its_whole_and_its_local_tensor_follows_writes():
    model = sharded(seeded(Even))
    total, want = model.head.weight.detach().sum(), seeded(Even).head.weight.sum().item()
    total.full_tensor().zero_()
    for write in (lambda: torch.mul(total, 2, out=total), lambda: total.view(1).mul_(2), lambda: None):
        local = total.to_local().clone()
        dist.all_reduce(local)
        assert [local.item(), total.item()] == pytest.approx([want, want], rel=1e-4)
        write()
        want *= 2


@on_ranks
def test_a_norm_that_is_reduced_by_hand_is_right():
    """Python's `sum` starts from 0, and in some releases torch replicates a partial sum to add a number."""
    reference, model = stepped(None)
    total = functools.reduce(torch.add, (param.grad.pow(2).sum() for param in model.parameters()))
    dist.all_reduce(total._local_tensor)
    assert_close(total.to_local(), sum(param.grad.pow(2).sum() for param in reference.parameters()))


@on_ranks
def test_writes_through_the_local_tensor_of_a_view_or_a_new_local_tensor_arrive():
    twins = stepped(None)
    want, got = twins.reference.head, twins.model.head
    with torch.no_grad():
        want.weight[:, :2].zero_(), got.weight[:, :2].to_local().zero_()
        want.weight.grad.add_(1), got.weight.grad.view(-1).to_local().add_(1)
        want.bias.mul_(2), want.bias.grad.mul_(3)
        got.bias._local_tensor, got.bias.grad._local_tensor = (
            got.bias.to_local() * 2,
            got.bias.grad.to_local() * 3,
        )
    twins.step()
    twins.train(backward, 1)
    twins.assert_same()


@pytest.mark.parametrize("derive", [lambda t: t.pow(2).sum(), lambda t: t.norm(dim=1), lambda t: t.t()])
@on_ranks
def test_a_penalty_on_the_local_tensor_of_a_result_has_the_gradient_of_the_whole(derive):
    def work(model, rank):
        result = derive(model.head.weight)
        (
            loss_of(model(batch())) + (result.to_local() if isinstance(result, DTensor) else result).sum()
        ).backward()

    twins = Twins(Even, by_blocks())
    twins.train(work, 2)
    twins.assert_same()


@on_ranks
def test_a_real_dtensor_may_take_the_place_of_a_parameter():
    """transformers loads so."""

    def shard(model):
        state = copy.deepcopy(model.state_dict())
        sharded(model.to("meta"))
        for name, param in state.items():
            module, _, key = name.rpartition(".")
            new = nn.Parameter(like(model.get_parameter(name), param))
            setattr(model.get_submodule(module), key, new)
            assert model.get_parameter(name) is new

    twins = Twins(Even, shard)
    twins.train(backward, 2)
    twins.assert_same()


@on_ranks
def test_a_model_may_go_back_to_the_meta_device():
    def shard(model):
        state, device = copy.deepcopy(model.state_dict()), model.head.weight.device
        sharded(model).to("meta")
        assert model.head.weight.is_meta and model.head.weight.to_local().shape == (3, 6)
        model.to_empty(device=device)
        model.load_state_dict({key: like(model.get_parameter(key), value) for key, value in state.items()})

    twins = Twins(Even, shard)
    twins.train(backward, 2)
    twins.assert_same()


@pytest.mark.transports("collectives")
@pytest.mark.cpu_only("compiles")
@on_ranks
def test_a_step_and_the_clipping_before_it_may_be_compiled():
    twins = Twins(Even, by_blocks(), functools.partial(adamw, foreach=True))

    def step(model, optimizer):
        doubled = nn.utils.clip_grad_norm_(model.parameters(), 0.1) * 2
        optimizer.step()
        return doubled

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            twins.run(backward)
            want = step(twins.reference, twins.optimizers[0])
            got = torch.compile(step, backend="aot_eager")(twins.model, twins.optimizers[1])
            assert_close(
                whole(torch.compile(lambda norm: norm * 2 + 1, backend="aot_eager")(got)), want * 2 + 1
            )
    twins.assert_same()


@pytest.mark.cpu_only("torch's DDP")
@pytest.mark.parametrize("inside", [True, False])
@on_ranks
def test_torchs_replicate_may_take_a_part_of_the_model(inside):
    def shard(model):
        if inside:
            replicate(model.stem)
            sharded(model)
        else:
            fsdp2.fully_shard(model.blocks[0], mesh=world())
            replicate(model)

    twins = Twins(Even, shard)
    twins.train(backward, 2)
    twins.assert_same()
