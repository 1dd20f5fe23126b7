"""Subclasses with `fsdp_pre_all_gather`. These round the weight on its way, which shows that they ran."""

import weakref

import pytest
import torch
import torch.distributed as dist
from support.adapter import seeded, world
from support.device import here
from support.models import WIDTH, batch, loss_of
from support.parallel import grid
from support.ranks import on_ranks, on_wire
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

from composable_fsdp import ShardingError, fsdp2, fully_shard
from composable_fsdp._runtime.units.lookup import units_in
from composable_fsdp.testing import whole


def rounded(tensor):
    return tensor.mul(8).round().div(8)


class Rounding(torch.Tensor):
    """It has no `__tensor_flatten__`, and its module gets the very tensor that was gathered."""

    NAMES = ("first",)
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, *parts):
        first = parts[0]
        tensor = cls._make_wrapper_subclass(cls, first.shape, dtype=first.dtype, device=first.device)
        vars(tensor).update(zip(cls.NAMES, parts, strict=True))
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        parts = (tree_map_only(cls, lambda t, name=name: getattr(t, name), args) for name in cls.NAMES)
        return cls(*(func(*part, **kwargs or {}) for part in parts))

    def fsdp_pre_all_gather(self, mesh):
        return [rounded(getattr(self, name)) for name in self.NAMES], None

    def fsdp_post_all_gather(self, outputs, metadata, dtype, *, out=None):
        return outputs[-1], outputs


class Pair(Rounding):
    NAMES = "first", "second"

    def __tensor_flatten__(self):
        return list(self.NAMES), None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return Pair(*inner.values())

    def fsdp_post_all_gather(self, outputs, metadata, dtype, *, out=None):
        assert [output.storage_offset() for output in outputs] == [0, 0]
        return outputs[-1], outputs


class Padding(Rounding):
    def fsdp_pre_all_gather(self, mesh, size, stride, module, policy):
        missing = -(-size[0] // mesh.size()) - len(self.first)
        return [nn.functional.pad(rounded(self.first), (0, 0, 0, missing))], None


class Careless(Rounding):
    """FSDP2 never unflattens a parameter, so nothing has shown that this method can't be called."""

    def __tensor_flatten__(self):
        return list(self.NAMES), None

    @staticmethod
    def __tensor_unflatten__(inner, size, stride):
        return Careless(*inner.values())


class Sum(Rounding):
    """An update goes to its first part alone."""

    NAMES = "first", "second"

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return cls(func(args[0].first, *args[1:]), args[0].second)


def build(kind=None, rows=4):
    model = seeded(lambda: nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, rows)))
    if kind:
        parts = (model[1].weight.detach().clone() for _ in getattr(kind, "NAMES", "ab"))
        model[1].weight = nn.Parameter(kind(*parts))
    return model


def set_hooks(param):
    """The first reads the tensor that it was set on, and the last of its inner tensors if it has any."""
    shard = param._local_tensor
    shard.fsdp_pre_all_gather = lambda mesh: ([rounded(getattr(shard, "b", shard))], None)
    shard.fsdp_post_all_gather = lambda outputs, metadata, dtype, *, out=None: (outputs[0], outputs)


def assert_trains_with_rounded_weights(kind, rows=4, mesh=None):
    plain, model = build(rows=rows), build(kind, rows)
    for module in (model[1], model):
        fsdp2.fully_shard(module, mesh=mesh or world())
    assert type(model[1].weight._local_tensor) is (kind or torch.Tensor)
    if not hasattr(kind, "fsdp_pre_all_gather"):
        set_hooks(model[1].weight)
    optimizers = [torch.optim.SGD(each.parameters(), 0.5) for each in (plain, model)]
    for _ in range(3):
        x, weight = batch(), plain[1].weight
        seen = weight + (rounded(weight) - weight).detach()
        want = loss_of(nn.functional.linear(plain[0](x), seen, plain[1].bias))
        got = loss_of(model(x))
        assert_close(got, want)
        assert mesh or not any(bucket.is_kept for bucket in next(units_in(model[1])).handle.own[:1])
        (got + want).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close([whole(param) for param in model.parameters()], [whole(p) for p in plain.parameters()])


@pytest.mark.parametrize(("kind", "rows"), [("Rounding", 4), ("Pair", 4), ("Padding", 5)])
@on_ranks
def test_the_hooks_run_on_every_transport(kind, rows):
    assert_trains_with_rounded_weights({k.__name__: k for k in (Rounding, Pair, Padding)}[kind], rows)


@on_ranks
def test_hooks_may_be_set_on_the_local_tensor():
    for kind in (None, TwoTensor):
        assert_trains_with_rounded_weights(kind)


@on_wire
def test_unshard_calls_hooks_that_no_forward_has_seen():
    plain, model, x = build(), build(), batch()
    for module in (*model, model):
        fsdp2.fully_shard(module, mesh=world())
    for layer in model:
        set_hooks(layer.weight)
    for layer, twin in zip(model, plain, strict=True):
        layer.unshard()
        twin.weight.data = rounded(twin.weight.data)
    assert_close([layer.weight for layer in model], [twin.weight for twin in plain])
    assert_close(model(x), plain(x))


@on_wire
def test_the_hooks_run_on_a_rank_that_has_all_rows():
    for kind in (Rounding, None):
        assert_trains_with_rounded_weights(kind, mesh=grid(replicate=dist.get_world_size(), shard=1))


@on_wire
def test_a_subclass_is_not_unflattened_unless_it_can_be():
    assert_trains_with_rounded_weights(Careless)


@on_wire
def test_the_first_hook_gets_the_shard_in_its_stored_dtype():
    model, seen = build(), []
    fsdp2.fully_shard(model, mesh=world(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))

    def before(self, mesh, size, stride, module, policy):
        seen.append((self.dtype, policy.param_dtype))
        return [self.first.to(policy.param_dtype)], None

    wrapped = build(type("Casting", (Rounding,), {"fsdp_pre_all_gather": before}))
    fsdp2.fully_shard(wrapped, mesh=world(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    x = batch()
    assert_close(wrapped(x), model(x))
    assert set(seen) == {(torch.float32, torch.bfloat16)}


@on_wire
def test_what_a_hook_has_decoded_is_not_kept_until_backward():
    decoded = []

    def after(self, outputs, metadata, dtype, *, out=None):
        weight = outputs[0].clone()
        decoded.append(weakref.ref(weight.untyped_storage()))
        return weight, outputs

    model = build(type("Decoding", (Rounding,), {"fsdp_post_all_gather": after}))
    for module in (model[1], model):
        fsdp2.fully_shard(module, mesh=world())
    loss = loss_of(model(batch()))
    assert [storage() for storage in decoded] == [None]
    loss.backward()
    assert len(decoded) == 2


@on_wire
def test_a_subclass_may_come_from_the_meta_device():
    with torch.device("meta"):
        model = build(Pair)
    plain, x = build(), batch()
    fsdp2.fully_shard(model, mesh=world()).to_empty(device=here()).load_state_dict(plain.state_dict())
    plain[1].weight.data = rounded(plain[1].weight.data)
    assert_close(model(x), plain(x))


@on_wire
def test_what_we_could_not_do_as_fsdp2_does_is_refused():
    unequal = build(Pair)
    unequal[1].weight.second.add_(1)
    cases = (unequal, "not copies"), (build(Sum), "not copies"), (build(Rounding, 5), "5 rows evenly")
    for model, message in cases:
        with pytest.raises(ShardingError, match=message):
            fsdp2.fully_shard(model, mesh=world())
        assert isinstance(model[1].weight, Rounding)
    model = fsdp2.fully_shard(build(), mesh=world())
    model(batch())
    model[1].weight._local_tensor.fsdp_pre_all_gather = print
    for _ in range(2):
        with pytest.raises(ShardingError, match=r"1\.weight .* must have both"):
            model(batch())
    with pytest.raises(ShardingError, match=r"1\.weight is a TwoTensor without gather hooks"):
        fsdp2.fully_shard(build(TwoTensor), mesh=world())(batch())
    with pytest.raises(ShardingError, match="only if it is frozen"):
        fully_shard(build(TwoTensor))
    model = build()
    set_hooks(fsdp2.fully_shard(model[1], mesh=world()).weight)
    with pytest.raises(ShardingError, match="before the root module was sharded"):
        fsdp2.fully_shard(model, mesh=world())(batch())
