"""Where torch's releases differ, the adapter follows the installed one. What it does not know it refuses."""

import copy
import dataclasses
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.adapter import Even, by_blocks, seeded, sharded, world
from support.models import Flow, Stack, backward, batch, linear, loss_of
from support.ranks import on_ranks, on_wire
from support.spy import spy
from torch import nn
from torch.distributed import fsdp
from torch.testing import assert_close

import composable_fsdp
from composable_fsdp import RankMismatchError, ShardingError
from composable_fsdp._facade import tensors as presented
from composable_fsdp.fsdp2 import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from composable_fsdp.testing import Twins, whole


@on_ranks
def test_every_operation_reaches_our_rules_and_not_dtensors():
    """torch 2.10 and 2.11 would take the whole norm for one rank's term, and double it."""
    twins = Twins(Even, by_blocks())
    twins.run(backward)
    want, got = (nn.utils.clip_grad_norm_(model.parameters(), 0.01) for model in twins)
    assert_close(got.full_tensor(), want)
    twins.assert_same()
    weight = twins.model.head.weight
    assert weight.sum().item() == pytest.approx(twins.reference.head.weight.sum().item(), abs=1e-5)
    twins.model.set_requires_gradient_sync(False)
    backward(twins.model)
    with pytest.raises(ShardingError, match="has not been reduced"):
        weight.detach() + weight.grad


def test_a_torch_that_cannot_be_made_to_reach_our_rules_is_refused():
    broken = mock.patch.multiple(presented, dispatches_proxies=lambda: False, insist_on_dispatch=mock.DEFAULT)
    with broken, pytest.raises(ShardingError, match="as if they were real DTensors"):
        presented.install()


def gradients(model):
    torch.manual_seed(dist.get_rank())
    backward(model)
    return [whole(param.grad) for param in model.parameters()]


def without_reduce_dtype(shard):
    return gradients(sharded(seeded(Even), shard, mp_policy=MixedPrecisionPolicy(torch.bfloat16)))


def our_api(module, mesh, mp_policy):
    composable_fsdp.fully_shard(module, mixed_precision=mp_policy)


@pytest.mark.parametrize(("release", "as_stored"), [((2, 14), False), ((2, 15), True)])
@pytest.mark.parametrize("shard", [fully_shard, our_api])
@on_ranks
def test_from_torch_2_15_on_gradients_are_reduced_as_they_are_stored(shard, release, as_stored):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32 if as_stored else torch.bfloat16)
    want = gradients(sharded(seeded(Even), shard, mp_policy=policy))
    with mock.patch("composable_fsdp._api.arguments.torch_release", lambda: release):
        got = without_reduce_dtype(shard)
    assert_close(got, want, rtol=0, atol=0)
    assert all(torch.equal(grad, grad.bfloat16().float()) for grad in got) != as_stored


@pytest.mark.cpu_only("FSDP2 is the peer")
@on_ranks
def test_without_a_reduce_dtype_the_gradients_are_those_of_the_installed_fsdp2():
    assert_close(without_reduce_dtype(fully_shard), without_reduce_dtype(fsdp.fully_shard))


@dataclasses.dataclass(frozen=True)
class Overriding(MixedPrecisionPolicy):
    """torch has this field from 2.15 on."""

    param_dtype_override_fn: Any = dataclasses.field(default=None, kw_only=True)


def routed(self, x):
    self.seen = self.gate.weight.dtype, self.gate.bias.dtype, self.body.weight.dtype
    return self.body(x) * self.gate(x.float()).sigmoid()


def router():
    return Flow(routed, gate=linear(), body=linear())


def with_exempt_gate(model, shard=fully_shard):
    gate, asked = list(map(id, model.gate.parameters())), []

    def choose(param):
        asked.append(id(param))
        return param.dtype if id(param) in gate else None

    shard(model, mesh=world(), mp_policy=Overriding(torch.bfloat16, param_dtype_override_fn=choose))
    assert len(asked) == len(set(asked)) == 4
    return model


@on_ranks
def test_an_override_keeps_a_parameter_in_its_dtype_also_in_a_copy_and_after_a_load():
    model = with_exempt_gate(seeded(router))
    with torch.device("meta"):
        loaded = router()
    with_exempt_gate(loaded).load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    models = model, copy.deepcopy(model), loaded
    first, *others = map(gradients, models)
    assert_close(others, [first, first])
    assert {each.seen for each in models} == {(torch.float32, torch.float32, torch.bfloat16)}


@pytest.mark.skipif(not hasattr(MixedPrecisionPolicy, "param_dtype_override_fn"), reason="It is newer.")
@pytest.mark.cpu_only("FSDP2 is the peer")
@on_ranks
def test_an_override_gives_the_gradients_that_fsdp2_does():
    ours, theirs = (with_exempt_gate(seeded(router), shard) for shard in (fully_shard, fsdp.fully_shard))
    assert_close(gradients(ours), gradients(theirs))


@on_wire
def test_a_wrong_override_is_refused_and_leaves_no_mark():
    model = seeded(router)

    def overriding(choose):
        return Overriding(torch.bfloat16, param_dtype_override_fn=choose)

    with pytest.raises(ValueError, match=r"param_dtype_override_fn gave torch\.float16"):
        fully_shard(model, mesh=world(), mp_policy=overriding(lambda _: torch.float16))
    with pytest.raises(RankMismatchError, match="exempt from param_dtype"):
        fully_shard(model, mesh=world(), mp_policy=overriding(lambda p: p.dtype if dist.get_rank() else None))
    with pytest.raises(ShardingError, match="param_dtype_override_fn works only with"):
        composable_fsdp.fully_shard(model, mixed_precision=overriding(lambda p: p.dtype))
    fully_shard(model, mesh=world(), mp_policy=MixedPrecisionPolicy(torch.bfloat16)).unshard()
    assert {param.dtype for param in model.parameters()} == {torch.bfloat16}
    model.reshard()


def with_new_field(kind):
    frozen = kind.__dataclass_params__.frozen
    return dataclasses.make_dataclass(kind.__name__, [("novel", int, 0)], bases=(kind,), frozen=frozen)


@on_wire
def test_a_field_or_a_policy_that_we_do_not_know_is_refused():
    def adapter(**options):
        return fully_shard(linear(), mesh=world(), **options)

    def ours(**options):
        return composable_fsdp.fully_shard(linear(), **options)

    cases = [
        (adapter, "mp_policy", MixedPrecisionPolicy),
        (adapter, "offload_policy", OffloadPolicy),
        (adapter, "offload_policy", CPUOffloadPolicy),
        (ours, "mixed_precision", MixedPrecisionPolicy),
        (ours, "mixed_precision", fsdp.MixedPrecision),
        (ours, "cpu_offload", fsdp.CPUOffload),
    ]
    for shard, keyword, kind in cases:
        newer = with_new_field(kind)
        shard(**{keyword: newer()})
        with pytest.raises(ShardingError, match=f"{kind.__name__}.novel is set to 1"):
            shard(**{keyword: newer(novel=1)})
    with pytest.raises(ShardingError, match="where DiskOffloadPolicy offloads to"):
        adapter(offload_policy=type("DiskOffloadPolicy", (OffloadPolicy,), {})())
    with pytest.raises(TypeError, match="novel"):
        adapter(novel=1)


@on_wire
def test_a_method_that_we_do_not_know_is_refused():
    class Fresh(nn.Linear):
        """No sharded class has been made of it yet."""

    novel = {"set_speed": lambda self: None, "speed": property(lambda self: 1)}
    with mock.patch.multiple(fsdp.FSDPModule, create=True, **novel):
        model = fully_shard(Fresh(2, 2), mesh=world())
        for use in (lambda: model.set_speed(), lambda: model.speed):
            with pytest.raises(ShardingError, match=r"does not know FSDPModule\.\w*speed"):
                use()


@on_ranks
def test_finalize_backward_reduces_what_was_held_once_it_may():
    twins = Twins(Stack, by_blocks())
    model = twins.model
    model.set_manual_backward_finalization(True)
    model.set_unshard_in_current_stream(True)
    assert model.finalize_backward() is None

    def work(each, rank):
        if each is not model:
            return backward(each), backward(each)
        model.set_requires_gradient_sync(False)
        model.set_reshard_after_backward(False)
        backward(model), backward(model)
        with spy(model) as sent:
            model.finalize_backward()
        assert not sent.count("reduce")
        model.set_requires_gradient_sync(True)
        model.set_reshard_after_backward(True)
        return model.finalize_backward(async_op=True).wait()

    twins.train(work, 2)
    device = model.head.weight.device
    assert model.get_all_gather_copy_in_stream() == torch.get_device_module(device).current_stream(device)


@on_wire
def test_newer_methods_that_cannot_be_honoured_are_refused_unless_they_set_the_default():
    model = sharded(seeded())
    for name, default in (
        ("custom_all_reduce", None),
        ("reduce_scatter_input_fn", None),
        ("keep_unsharded_storage", False),
    ):
        getattr(model, f"set_{name}")(default)
        with pytest.raises(ShardingError, match=f"set_{name} is not supported"):
            getattr(model, f"set_{name}")(print)
    with pytest.raises(ShardingError, match="finalize_backward is for the root module"):
        model.blocks[0].finalize_backward()
    loss = loss_of(model(batch()))
    loss.register_hook(lambda _: model.finalize_backward())
    with pytest.raises(ShardingError, match="while a backward runs"):
        loss.backward()


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="It is newer.")
@on_wire
def test_a_grad_dtype_other_than_the_stored_one_is_refused_before_and_after_sharding():
    model = linear(dtype=torch.bfloat16)
    model.weight.grad_dtype = torch.float32
    with pytest.raises(ShardingError, match=r"weight is stored in torch\.bfloat16"):
        fully_shard(model, mesh=world())
    model.weight.grad_dtype = torch.bfloat16
    fully_shard(model, mesh=world())
    with pytest.raises(ShardingError, match=r"can't have grad_dtype=torch\.float32"):
        model.bias.grad_dtype = torch.float32
    assert model.bias.grad_dtype == torch.bfloat16
