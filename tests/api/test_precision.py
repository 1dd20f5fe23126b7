"""Mixed precision, autocast, loss scaling and offload."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.device import here
from support.models import WIDTH, Block, Flow, Stack, backward, batch, by_block, by_name, linear, loss_of
from support.ranks import on_ranks
from torch import nn
from torch.distributed import fsdp
from torch.utils.checkpoint import checkpoint

from composable_fsdp import (
    MixedPrecision,
    ShardingError,
    checkpoint_module,
    clip_grad_norm_,
    fully_shard,
    no_sync,
    replicate,
)
from composable_fsdp.testing import Twins, whole

BF16 = MixedPrecision(param_dtype=torch.bfloat16)
LOOSE = {"rtol": 0.05, "atol": 0.02}


@pytest.mark.parametrize("call", [by_block, lambda **options: functools.partial(replicate, **options)])
@on_ranks
def test_gradients_are_exactly_those_of_a_low_precision_copy(call):
    torch.manual_seed(0)
    model, batches = Stack(), batch(8).chunk(2)
    copies = [copy.deepcopy(model).bfloat16() for _ in batches]
    before = model.stem.weight.detach().clone()
    call(mixed_precision=MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32))(model)
    output = model(batches[dist.get_rank()])
    loss_of(output).backward()
    for low, x in zip(copies, batches, strict=True):
        loss_of(low(x.bfloat16())).backward()
    assert output.dtype == torch.bfloat16 and torch.equal(whole(model.stem.weight), before.cpu())
    for param, first, second in zip(*(m.parameters() for m in (model, *copies)), strict=True):
        torch.testing.assert_close(
            whole(param.grad), (first.grad.float() + second.grad.float()) / 2, rtol=0, atol=0
        )


@on_ranks
def test_torchs_own_option_objects_are_accepted():
    for options in [
        {"mixed_precision": fsdp.MixedPrecision(torch.bfloat16), "cpu_offload": fsdp.CPUOffload(True)},
        {
            "mixed_precision": fsdp.MixedPrecisionPolicy(torch.bfloat16),
            "cpu_offload": fsdp.CPUOffloadPolicy(),
        },
        {"mixed_precision": BF16, "strategy": fsdp.ShardingStrategy.SHARD_GRAD_OP},
    ]:
        twins = Twins(Stack, by_block(**options))
        twins.train(backward, steps=1, **LOOSE)
        assert twins.model(batch()).dtype == torch.bfloat16
    with pytest.raises(ShardingError, match="_module_classes_to_ignore"):
        fully_shard(Stack(), mixed_precision=fsdp.MixedPrecision(_module_classes_to_ignore=[nn.LayerNorm]))
    with pytest.raises(ShardingError, match="HYBRID_SHARD needs a 2-D mesh"):
        fully_shard(Stack(), strategy=fsdp.ShardingStrategy.HYBRID_SHARD)


@on_ranks
def test_batch_norm_stays_in_float32_while_other_buffers_are_cast():
    def flow(m, x):
        m.calls += 1
        seen.append((m.table.dtype, m.norm.running_mean.dtype, m.norm.weight.dtype))
        return m.b(m.norm(m.a(x)) + m.table)

    def build():
        model = Flow(flow, a=linear(), norm=nn.BatchNorm1d(WIDTH), b=linear())
        model.register_buffer("table", torch.randn(WIDTH))
        model.register_buffer("calls", torch.zeros(()))
        return model

    seen = []
    precision = MixedPrecision(
        param_dtype=torch.bfloat16, buffer_dtype=torch.bfloat16, output_dtype=torch.float32
    )
    twins = Twins(build, by_name(mixed_precision=precision))
    twins.train(lambda model, rank: loss_of(model(batch(32))).backward(), **LOOSE)
    assert twins.model(batch()).dtype == torch.float32
    assert seen[-1] == (torch.bfloat16, torch.float32, torch.float32)
    assert torch.equal(twins.model.table, twins.reference.table)


@pytest.mark.parametrize(("cast", "table_dtype"), [(None, torch.float32), (True, torch.bfloat16)])
@pytest.mark.parametrize("recompute", ["no", "checkpoint", "reentrant", "checkpoint_module"])
@on_ranks
def test_a_table_for_an_inner_unit_is_cast_only_on_request_and_alike_in_recomputation(
    cast, table_dtype, recompute
):
    def inner(m, x, table):
        seen.append(table.dtype)
        return m.a(x * table.to(x.dtype))

    def outer(m, x):
        args = m.stem(x), torch.ones(WIDTH)
        if recompute in ("checkpoint", "reentrant"):
            return checkpoint(m.unit, *args, use_reentrant=recompute == "reentrant")
        return m.unit(*args)

    seen, model = [], Flow(outer, stem=linear(), unit=Flow(inner, a=linear()))
    if recompute == "checkpoint_module":
        checkpoint_module(model.unit)
    by_name("unit", mixed_precision=MixedPrecision(param_dtype=torch.bfloat16, cast_forward_inputs=cast))(
        model
    )
    backward(model)
    assert seen == [table_dtype] * (1 if recompute == "no" else 2)


@on_ranks
def test_units_of_different_precision_hand_over_their_activations():
    def low_inside(model):
        fully_shard(model.blocks[0], mixed_precision=BF16)
        fully_shard(model.blocks[2], mixed_precision=BF16)
        by_block()(model)

    def full_inside(model):
        fully_shard(model.blocks[1].norm)
        fully_shard(model.blocks[2])
        by_block(mixed_precision=BF16)(model)

    for shard in (low_inside, full_inside):
        Twins(Stack, shard).train(backward, steps=2, **LOOSE)


@on_ranks
def test_a_weight_that_is_read_by_a_parent_comes_in_its_precision():
    def flow(m, x):
        x = F.embedding(x.argmax(-1), m.a.weight) + m.a.bias
        return F.linear(x @ m.a.weight, m.a.weight)

    twins = Twins(lambda: Flow(flow, a=linear()), by_name("a", mixed_precision=BF16))
    twins.train(
        lambda model, rank: (loss_of(model(torch.eye(WIDTH))) + model.a.weight.square().sum()).backward(),
        **LOOSE,
    )


@on_ranks
def test_frozen_bfloat16_weights_are_stored_as_they_are():
    model = Stack()
    model.blocks.bfloat16().requires_grad_(False)
    backward(by_block(mixed_precision=BF16)(model))
    assert model.blocks[0].up.weight.to_local().dtype == torch.bfloat16
    assert model.stem.weight.grad.dtype == torch.float32


@pytest.mark.parametrize("frozen", [False, True])
@on_ranks
def test_autocast_gives_the_gradients_of_one_process(frozen):
    def build():
        model = Stack()
        model.blocks.requires_grad_(not frozen)
        return model

    def work(model, rank):
        with torch.autocast(here().type, torch.bfloat16, cache_enabled=False):
            loss = loss_of(model(batch()))
        loss.backward()

    Twins(build, by_block()).train(work, steps=1, rtol=1e-6, atol=1e-7)


@on_ranks(world=3)
def test_float16_gradients_do_not_overflow_in_the_average():
    for call in (fully_shard, replicate):
        model = call(linear(), mixed_precision=MixedPrecision(param_dtype=torch.float16))
        model(torch.ones(1, WIDTH)).backward(torch.full((1, WIDTH), 60000.0))
        torch.testing.assert_close(whole(model.bias.grad), torch.full((WIDTH,), 60000.0), rtol=2e-3, atol=0)


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
@on_ranks
def test_grad_scaler_skips_on_all_ranks_when_one_shard_overflows(options):
    model = by_block(mixed_precision=MixedPrecision(param_dtype=torch.float16))(Stack())
    optimizer, scaler = (
        torch.optim.Adam(model.parameters(), **options),
        torch.amp.GradScaler(here().type, 64.0),
    )
    changed = []
    for step in range(3):
        before = whole(model.stem.weight)
        optimizer.zero_grad()
        scaler.scale(loss_of(model(batch()))).backward()
        if step == 1 and dist.get_rank():
            model.head.bias.grad.to_local()[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        changed.append(not torch.equal(whole(model.stem.weight), before))
    assert changed == [True, False, True] and scaler.get_scale() == 32


KEEP = MixedPrecision(param_dtype=torch.bfloat16, keep_low_precision_grads=True)
OPTIMIZERS = [
    functools.partial(kind, lr=0.01, **options, **form)
    for kind, options in (
        (torch.optim.AdamW, {"eps": 0.1}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
    )
    for form in ({"foreach": False}, {"foreach": True}, {"fused": True})
]


@pytest.mark.parametrize(
    "shard",
    [
        by_block(mixed_precision=KEEP),
        by_block(mixed_precision=KEEP, cpu_offload=True),
        functools.partial(replicate, mixed_precision=KEEP),
    ],
    ids=["sharded", "offloaded", "replicated"],
)
@on_ranks
def test_optimizers_take_low_precision_gradients(shard):
    def work(model, rank):
        backward(model)
        with no_sync(model):
            backward(model)
        backward(model)

    for optimizer in [*OPTIMIZERS, torch.optim.Adafactor]:
        twins = Twins(Block, shard, optimizer)
        for _ in range(2):
            twins.zero_grad()
            twins.run(work)
            for model in twins:
                clip_grad_norm_(model, 1.0)
            twins.step()
        assert {param.grad.to_local().dtype for param in twins.model.parameters()} == {torch.bfloat16}
        assert {param.dtype for param in twins.model.parameters()} == {torch.float32}
        twins.assert_same(**LOOSE)


@on_ranks
def test_grad_scaler_with_float16_gradients_is_refused_by_name():
    model = fully_shard(
        linear(), mixed_precision=MixedPrecision(param_dtype=torch.float16, keep_low_precision_grads=True)
    )
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler(here().type, 2.0)
    scaler.scale(loss_of(model(batch()))).backward()
    with pytest.raises(ShardingError, match="keep_low_precision_grads"):
        scaler.step(optimizer)


@pytest.mark.cpu_only("It writes through numpy.")
@on_ranks
def test_offloaded_shards_are_not_the_memory_that_computes():
    def flow(m, x):
        part = stored.to_local()
        assert not 0 <= part.data_ptr() - m.a.weight.data_ptr() < m.a.weight.nbytes
        weight = m.a.weight.detach().numpy()
        if next(forwards) == 3:
            weight[:] = 0
            assert part.all()
        return m.a(x)

    model = fully_shard(Flow(flow, a=linear()), cpu_offload=True)
    stored, forwards = model.a.weight, iter(range(4))
    for _ in range(4):
        backward(model)
    assert not whole(stored).any()


@on_ranks
def test_a_forward_casts_a_router_back_to_float32():
    def flow(m, x):
        m.router = m.router.to(torch.float32)
        scores = m.router(x.float())
        assert scores.dtype == torch.float32
        return m.expert(x) * scores

    precision = MixedPrecision(param_dtype=torch.bfloat16)
    twins = Twins(
        lambda: Flow(flow, router=linear(), expert=linear()),
        lambda m: fully_shard(m, mixed_precision=precision),
    )
    twins.train(backward, rtol=0.05, atol=0.01)


@pytest.mark.parametrize("around", [replicate, fully_shard])
@on_ranks
def test_a_weight_that_is_tied_to_another_units_replica_is_cast(around):
    def build():
        model = Flow(lambda m, x: m.b(m.a(x)), a=linear(), b=linear())
        model.b.weight = model.a.weight
        return model

    def shard(model):
        precision = MixedPrecision(param_dtype=torch.float64)
        replicate(model.a, mixed_precision=precision)
        around(model, mixed_precision=precision)

    Twins(build, shard).train(backward)
