"""`cpu_offload` beside an accelerator: what it computes, what it holds, and who waits for whom."""

import copy
import functools
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import accelerator
from support.device import here, host_waits, peak_bytes
from support.models import Block, Flow, Stack, backward, batch, by_block, by_name, linear, loss_of
from support.ranks import on_accelerators, on_simulator, square_mesh
from support.spy import runtime_of
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy

from composable_fsdp import MixedPrecision, ShardingStrategy, clip_grad_norm_, fully_shard, join
from composable_fsdp.testing import Twins, whole

offloaded = functools.partial(by_block, cpu_offload=True)
OPTIMIZERS = {
    "loop": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, foreach=False),
    "foreach": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, foreach=True),
    "fused": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True),
    "adafactor": torch.optim.Adafactor,
}


def stepper(model, width=6, clip=lambda model: clip_grad_norm_(model, 0.1), steps=5):
    """A function that takes one more step, once the order has settled."""
    optimizer, x = OPTIMIZERS["fused"](model.parameters()), batch(1, width)

    def step():
        loss_of(model(x)).backward()
        clip(model)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(steps):
        step()
    return step


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@on_accelerators
def test_state_is_on_the_host_and_trains_as_on_the_device(optimizer):
    twins = Twins(Stack, offloaded(), OPTIMIZERS[optimizer])
    twins.train(backward, steps=4)
    for param in twins.model.parameters():
        state = twins.optimizers[1].state[param].values()
        assert param.is_cpu and param.is_pinned() and all(t.is_cpu for t in (param.grad, *state))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * weight, (grad * x).sum(0)


READS = {
    "linear": lambda m, x: F.linear(x, m.b.weight, m.b.bias),
    "view": lambda m, x: x @ m.b.weight.T[...] + m.b.weight[1],
    "cast": lambda m, x: x + m.b.bias.double().exp().float(),
    "penalty": lambda m, x: x + m.b.weight.norm() + m.b.bias.square() + torch.ones_like(m.b.bias),
    "noise": lambda m, x: x * (m.b.bias + torch.randn_like(m.b.bias) + m.b.bias.new_ones(6)),
    "full_tensor": lambda m, x: x * getattr(m.b.bias, "full_tensor", m.b.bias.clone)().to(x.device),
    "anchor": lambda m, x: x * torch.dot(m.b.bias, m.b.bias.detach().clone()),
    "lookup": lambda m, x: F.embedding(x.argmax(-1), m.b.weight),
    "function": lambda m, x: Scale.apply(x, m.b.bias),
}


@pytest.mark.parametrize("read", READS)
@on_accelerators
def test_a_weight_is_read_outside_its_unit(read):
    def work(model, rank):
        loss_of(READS[read](model, model(batch()))).backward()

    def flow(m, x):
        return READS[read](m, m.a(x).to(m.b.weight.device))

    Twins(lambda: Flow(flow, a=linear(), b=linear()), by_name("a", "b", cpu_offload=True)).train(work)


@on_accelerators
def test_gradients_are_scaled_by_a_number_on_the_device():
    twins, tokens = Twins(Stack, offloaded()), torch.tensor(3.0)
    twins.run(backward)
    for model in twins:
        model.head.weight.grad.div_(tokens)
        torch._foreach_mul_([param.grad for param in model.parameters()], tokens)
    twins.assert_same()


@on_accelerators
def test_hooks_and_gradients_by_hand():
    twins = Twins(Stack, offloaded())
    for model in twins:
        model.stem.weight.register_hook(lambda grad: grad * torch.full((6,), 0.5))
    twins.train(backward)

    def by_hand(model, rank):
        params = list(model.parameters())
        for param, grad in zip(params, torch.autograd.grad(loss_of(model(batch())), params), strict=True):
            param.grad = grad

    twins.train(by_hand)
    with torch.no_grad():
        for model in twins:
            model.head.weight.add_(torch.eye(6))
            model.head.bias.data = torch.ones(6)
            model.stem.weight[0] = torch.ones(6)
    twins.train(backward)
    torch.testing.assert_close(copy.deepcopy(twins.model)(x := batch()), twins.reference(x))


@on_accelerators
def test_a_penalty_may_combine_frozen_and_trainable_parameters():
    def build():
        model = Stack()
        model.blocks[1].requires_grad_(False)
        return model

    def work(model, rank):
        norms = torch.stack([param.norm() for param in model.parameters()])
        frozen = torch.nn.functional.normalize(model.blocks[1].up.weight)
        (loss_of(model(batch()) @ frozen.T) + 0.01 * norms.sum()).backward()

    Twins(build, offloaded()).train(work)


@on_accelerators
def test_all_reductions_start_on_the_devices_thread():
    model, threads = offloaded()(Stack()), set()
    executor = runtime_of(model).executor
    reduce = executor._reduce
    executor._reduce = lambda *args: threads.add(threading.get_ident()) or reduce(*args)
    try:
        (loss_of(model(batch())) + model.head.weight.square().sum()).backward()
    finally:
        del executor._reduce
    assert len(threads) == 1 and threading.get_ident() not in threads


@pytest.mark.parametrize("optimizer", ["loop", "fused"])
@on_accelerators
def test_loss_scaling_skips_an_overflow_on_all_ranks(optimizer):
    twins, scaler = Twins(Stack, offloaded(), OPTIMIZERS[optimizer]), torch.amp.GradScaler(here().type, 64.0)
    for step in range(4):
        overflow = torch.inf if step == 1 and dist.get_rank() else 1
        twins.zero_grad()

        def work(model, rank, overflow=overflow):
            loss = loss_of(model(batch()))
            (scaler.scale(loss * overflow) if model is twins.model else loss).backward()

        twins.run(work)
        scaler.step(twins.optimizers[1])
        scaler.update()
        if step != 1:
            twins.optimizers[0].step()
    twins.assert_same()
    assert scaler.get_scale() == 32


@on_accelerators
def test_a_rank_that_has_joined_unscales_clips_and_steps_on_the_host():
    weights = []
    for shard in (by_block(), offloaded()):
        torch.manual_seed(0)
        model, x, scaler = shard(Stack()), batch(), torch.amp.GradScaler(here().type, 4.0)
        optimizer = OPTIMIZERS["loop"](model.parameters())
        with join(model):
            for _ in range(2 + 2 * dist.get_rank()):
                scaler.scale(loss_of(model(x))).backward()
                scaler.unscale_(optimizer)
                clip_grad_norm_(model, 0.1)
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        weights.append([whole(param) for param in model.parameters()])
    torch.testing.assert_close(*weights)


WAYS = {
    "zero-3": (2, dict),
    "one rank": (1, dict),
    "zero-2": (2, lambda: {"strategy": ShardingStrategy.SHARD_GRAD_OP}),
    "no shard": (2, lambda: {"strategy": ShardingStrategy.NO_SHARD}),
    "hybrid": (4, lambda: {"mesh": square_mesh()}),
    "bfloat16": (
        2,
        lambda: {"mixed_precision": MixedPrecision(torch.bfloat16, keep_low_precision_grads=True)},
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_host_waits_once_a_step_with_offload_and_never_without(accelerated, way):
    def run():
        def torchs(model):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)

        for shard, waits in ((offloaded, 1), (by_block, 0)):
            for clip in ({}, {"clip": torchs}):
                step = stepper(shard(**WAYS[way][1]())(Stack(2)), **clip)
                assert host_waits(step) <= waits

    accelerated(run, world=WAYS[way][0])


@pytest.mark.parametrize("way", ["zero-3", "one rank", "no shard", "hybrid"])
def test_the_device_holds_only_the_units_in_flight(accelerated, way):
    def peak(depth):
        with torch.device("cpu"):
            model = Stack(depth, 128, 512)
        return peak_bytes(stepper(offloaded(device_id=here(), **WAYS[way][1]())(model), 128))

    def run():
        unit = sum(param.nbytes for param in Block(128, 512).parameters())
        shallow, deep = peak(6), peak(18)
        assert deep < shallow + unit / 2 and deep < 8 * unit

    accelerated(run, world=WAYS[way][0])


@on_simulator
def test_copies_overlap_compute():
    step = stepper(offloaded()(Stack(4)))
    with accelerator.trace() as trace:
        step()
    products = trace.named("mm")
    alone = [c.name for c in trace.named("load") if not any(map(c.overlaps, products))]
    # The first upload has nothing before it, and the last download nothing after it.
    assert (len(trace.named("upload")), len(trace.named("download"))) == (8, 5)
    assert alone == ["upload", "download"]


@on_accelerators
def test_memory_need_not_be_pinned():
    policy = CPUOffloadPolicy(pin_memory=False)
    twins = Twins(Stack, functools.partial(fully_shard, cpu_offload=policy))
    twins.train(backward)
    assert not twins.model.stem.weight.is_pinned()


@pytest.mark.parametrize("is_kept", [False, True], ids=["taken anew", "kept"])
@on_accelerators
def test_a_write_to_a_local_shard_does_not_overtake_its_upload(is_kept):
    def flow(m, x):
        with torch.no_grad():
            outputs.append(m.teacher(x))
            (kept if is_kept else m.teacher.weight.to_local()).mul_(0.5)
        return m.student(x)

    model, outputs, x = Flow(flow, student=linear(), teacher=linear()), [], batch()
    by_name("student", "teacher", cpu_offload=True)(model)
    weight, bias = (whole(param).to(x.device) for param in model.teacher.parameters())
    kept = model.teacher.weight.detach().to_local() if is_kept else None
    for step in range(4):
        model(x).sum().backward()
        torch.testing.assert_close(outputs[step], F.linear(x, weight * 0.5**step, bias))
