"""Accumulation, clipping, recomputation and summoning."""

import copy
import functools
import inspect
import math

import pytest
import torch
import torch.distributed as dist
from support.device import on_accelerator
from support.models import Block, Flow, Stack, backward, batch, by_block, linear, loss_of
from support.ranks import on_ranks, on_wire
from support.spy import spy
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from composable_fsdp import (
    MixedPrecision,
    ShardingError,
    checkpoint_module,
    clip_grad_norm_,
    fully_shard,
    no_sync,
    replicate,
    summon_full_params,
)
from composable_fsdp.testing import Twins, whole

WAYS = {"sharded": by_block(), "offloaded": by_block(cpu_offload=True), "replicated": replicate}
each_way = pytest.mark.parametrize("shard", WAYS.values(), ids=WAYS)


@each_way
@on_ranks
def test_accumulation_with_and_without_no_sync_and_with_parts_used_only_sometimes(shard):
    def work(model, rank):
        backward(model.blocks[0])
        with no_sync(model):
            backward(model.blocks[1].up if rank else model.stem)
            backward(model.blocks[0])
        backward(model.head)
        with no_sync(model):
            backward(model.head)
        backward(model.blocks[0])

    Twins(Stack, shard).train(work, steps=4)


@each_way
@on_ranks
def test_unreduced_gradients_can_be_zeroed_but_not_used(shard):
    twins = Twins(Stack, shard)
    model = twins.model
    for set_to_none in (False, True):
        with no_sync(model), spy(model) as sent:
            backward(model)
        assert sent.count("reduce") == 0
        for use in (twins.optimizers[1].step, lambda: clip_grad_norm_(model, 1), model.head.bias.grad.norm):
            with pytest.raises(ShardingError, match="computed under no_sync"):
                use()
        model.zero_grad(set_to_none)
        twins.reference.zero_grad()
        twins.run(backward)
        twins.assert_same()


@on_ranks
def test_no_sync_adds_up_in_the_dtype_of_the_reduction():
    model = fully_shard(
        linear(), mixed_precision=MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    )
    with no_sync(model):
        for scale in (1024, 1):
            (model(batch(1)).sum() * scale).backward()
    model(batch(1)).sum().backward()
    assert whole(model.bias.grad).tolist() == [1026] * 6


@pytest.mark.parametrize("order", [2, 1, 3, math.inf, -math.inf, 0.5])
@on_ranks(world=3)
def test_the_norm_counts_each_element_once(order):
    def build():
        model = Stack()
        model.blocks[2] = Flow(
            lambda m, x: m.a(x.double()).float() * m.scale,
            a=linear().double(),
            scale=nn.Parameter(torch.ones(())),
        )
        return model

    def shard(model):
        replicate(model.blocks[0])
        fully_shard(model.blocks[1], flatten_parameters=True, shard_size_multiple=64, cpu_offload=True)
        fully_shard(model)

    twins = Twins(build, shard)
    for clip in (clip_grad_norm_, lambda model, *args: nn.utils.clip_grad_norm_(model.parameters(), *args)):
        twins.run(backward)
        want = nn.utils.clip_grad_norm_(twins.reference.parameters(), 1e-3, order)
        torch.testing.assert_close(clip(twins.model, 1e-3, order), want, rtol=1e-3, atol=1e-9)
        twins.assert_same(rtol=1e-3)


@on_ranks
def test_ignored_gradients_count_once_for_each_rank_and_low_precision_adds_up_in_float32():
    model = nn.ParameterList([torch.ones(3001).bfloat16(), torch.ones(2)])
    fully_shard(model, ignored_params=[model[1]])
    model[0].grad = torch.ones_like(model[0])
    model[1].grad = torch.full((2,), 5.0) if dist.get_rank() else None
    assert clip_grad_norm_(model, 1e9, 1).item() == 3011
    model[1].grad = torch.full((2,), 5.0)
    assert clip_grad_norm_(model, 1e9, 1).item() == 3021


@on_ranks
def test_a_non_finite_norm_raises_on_all_ranks_on_request():
    model = by_block()(Stack())
    assert clip_grad_norm_(model, 1.0) == 0
    backward(model)
    if dist.get_rank():
        model.stem.weight.grad.to_local().fill_(math.nan)
    with pytest.raises(ShardingError, match="non-finite"):
        clip_grad_norm_(model, 1.0, error_if_nonfinite=True)
    with pytest.raises(ShardingError, match="takes the model"):
        clip_grad_norm_(model.parameters(), 1.0)


class Noisy(Block):
    def forward(self, x, *, scale=1.0, shift=None):
        y = nn.functional.dropout(super().forward(x), 0.3) * scale + shift
        return {"hidden": y, "label": "text"}


def noisy_model():
    def flow(m, x):
        for block in m.blocks:
            x = block(x, scale=0.5, shift=m.stem(x))["hidden"]
        return x

    return Flow(flow, stem=linear(), blocks=nn.ModuleList(Noisy() for _ in range(3)))


def keep_matmuls():
    def policy(context, op, *args, **kwargs):
        keep = op is torch.ops.aten.addmm.default
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


@pytest.mark.parametrize(
    "options",
    [{"policy": {Noisy}}, {"policy": {nn.Linear}}, {}, {"policy": {Noisy}, "context_fn": keep_matmuls}],
    ids=["units", "inside", "root", "selective"],
)
@on_ranks
def test_recomputation_changes_nothing_before_or_after_sharding(options):
    recompute = functools.partial(checkpoint_module, **options)
    for shard in (
        lambda m: by_block()(recompute(m)),
        lambda m: recompute(by_block()(m)),
        lambda m: replicate(recompute(m)),
    ):
        twins = Twins(noisy_model, shard)
        twins.train(backward)
        assert list(twins.model.state_dict()) == list(twins.reference.state_dict())
    assert list(inspect.signature(twins.model.blocks[0].forward).parameters) == ["x", "scale", "shift"]


@on_ranks
def test_recomputation_saves_only_each_blocks_input():
    def saved_activations(model):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape[:1]) or t, lambda t: t):
            model(batch(13))
        return saved.count((13,))

    assert saved_activations(by_block()(Stack())) == saved_activations(Stack()) == 2 + 3 * 6
    assert saved_activations(checkpoint_module(by_block()(Stack()), policy={Block})) <= 2 + 3


def test_a_recomputed_model_is_copied_and_refuses_a_second_call():
    model = checkpoint_module(Stack(), policy={Block})
    twin = copy.deepcopy(model)
    backward(twin)
    assert twin.blocks[0].up.weight.grad is not None and model.blocks[0].up.weight.grad is None
    with pytest.raises(ShardingError, match=r"blocks\.0 is already recomputed"):
        checkpoint_module(model, policy={Block})
    with pytest.raises(ShardingError, match="has no forward"):
        checkpoint_module(model.blocks)


@pytest.mark.parametrize(
    "options",
    [{}, {"flatten_parameters": True, "mixed_precision": MixedPrecision(param_dtype=torch.float64)}],
    ids=["rows", "flat"],
)
@on_ranks(world=3)
def test_summoned_parameters_are_plain_and_their_edits_are_kept(options):
    twins = Twins(lambda: Stack(2), by_block(**options))
    twins.run(backward)
    params = list(twins.model.parameters())
    for model in twins:
        with summon_full_params(model, with_grads=True), torch.no_grad():
            assert all(type(param) is nn.Parameter for param in model.parameters())
            (model.stem.weight if on_accelerator() else model.stem.weight.numpy())[0] = 7
            model.head.weight.data = torch.eye(6)
            model.blocks[0].up.bias.grad.mul_(3)
            model.head.bias.grad = None
    twins.assert_same()
    assert all(a is b for a, b in zip(params, twins.model.parameters(), strict=True))
    with summon_full_params(twins.model.blocks[1].up, writeback=False), torch.no_grad():
        twins.model.blocks[1].up.weight.zero_()
    with summon_full_params(twins.model):
        torch.testing.assert_close(twins.model(torch.ones(1, 6)), twins.reference(torch.ones(1, 6)))
    twins.train(backward, steps=1)


@on_ranks
def test_rank0_only_summons_to_and_writes_back_from_the_first_rank():
    model = by_block()(Stack())
    with summon_full_params(model, rank0_only=True), torch.no_grad():
        assert (type(model.stem.weight) is nn.Parameter) == (dist.get_rank() == 0)
        if dist.get_rank() == 0:
            model(batch())
            model.stem.weight.fill_(2)
    assert (whole(model.stem.weight) == 2).all()


@on_wire
def test_a_backward_under_summon_is_refused_and_an_error_restores_the_shards():
    model = by_block()(Stack())
    with pytest.raises(ShardingError, match="outside summon_full_params"), summon_full_params(model):
        backward(model)
    assert hasattr(model.stem.weight, "to_local")
    loss_of(model(batch())).backward()


@on_ranks
def test_a_step_that_summoning_would_undo_is_refused():
    twins = Twins(Stack, by_block())
    twins.run(backward)
    with summon_full_params(twins.model), pytest.raises(ShardingError, match=r"stem\.weight is summoned"):
        twins.optimizers[1].step()
    twins.assert_same()
    with summon_full_params(twins.model, writeback=False):
        twins.step()
    twins.assert_same()
