"""Subclasses with `fsdp_pre_all_gather`, against one plain process. torchao's float8 is emulated."""

import contextlib
import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from quantized.test_weights import train
from support.adapter import world
from support.device import here, on_accelerator
from support.models import batch, loss_of
from support.ranks import on_ranks, on_wire, square_mesh
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from torchao.float8 import (
    Float8LinearConfig,
    convert_to_float8_training,
    fsdp_utils,
    precompute_float8_dynamic_scale_for_fsdp,
)
from torchao.prototype.quantized_training import int8_weight_only_quantized_training
from torchao.quantization import NF4Tensor, quantize_, to_nf4

from composable_fsdp import (
    MixedPrecision,
    ShardingError,
    checkpoint_module,
    fsdp2,
    fully_shard,
    load_checkpoint,
    load_full_state_dict,
    save_checkpoint,
    summon_full_params,
)
from composable_fsdp._runtime.units.lookup import units_in
from composable_fsdp._transport.base import Transport
from composable_fsdp.testing import whole

WIDTH = 32


def build():
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()) for _ in range(3))
    return nn.Sequential(nn.Linear(6, WIDTH), *layers)


def in_float8(model):
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name != "0")


def by_layer(model, **options):
    return fully_shard(model, policy={nn.Sequential}, **options)


WAYS = {
    "plainly": by_layer,
    "flat": functools.partial(by_layer, flatten_parameters=True),
    "offload": functools.partial(by_layer, cpu_offload=True),
    "cache": functools.partial(by_layer, weight_cache="1MiB"),
    "budget": functools.partial(by_layer, memory="auto"),
    "recomputed": lambda model: by_layer(checkpoint_module(model, policy={nn.Sequential})),
    "copied": lambda model: copy.deepcopy(by_layer(model)),
}


@pytest.mark.parametrize("way", WAYS)
@on_ranks
def test_float8_trains_as_in_one_process(way):
    train(in_float8(build()), WAYS[way](in_float8(build())))


def assert_same_gradients(shard):
    """With more than two ranks the sums differ in their last bits, which a second step would round apart."""
    plain, model = in_float8(build()), shard(in_float8(build()))
    batches = [batch() for _ in range(dist.get_world_size())]
    for x in batches:
        loss_of(plain(x)).backward()
    loss_of(model(batches[dist.get_rank()])).backward()
    for got, want in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(whole(got.grad), want.grad / len(batches))


@on_wire(world=3)
def test_rows_that_do_not_divide_are_gathered_as_they_are():
    assert_same_gradients(by_layer)


@on_wire(world=4)
def test_hybrid_sharding():
    assert_same_gradients(functools.partial(by_layer, mesh=square_mesh()))


@on_wire
def test_one_byte_an_element_is_gathered_and_none_is_kept():
    model = by_layer(in_float8(build()), mixed_precision=MixedPrecision(param_dtype=torch.bfloat16))
    with mock.patch.object(Transport, "gather", autospec=True, side_effect=Transport.gather) as gather:
        loss = loss_of(model(batch()))
        assert not any(bucket.is_kept for unit in units_in(model) for bucket in unit.handle.own)
        loss.backward()
    specs = [shards.spec for call in gather.call_args_list for shards in call.args[1]]
    sizes = [spec.layout.full_numel * spec.compute_dtype.itemsize for spec in specs]
    assert sizes.count(WIDTH * WIDTH) >= 5 and max(sizes) == WIDTH * WIDTH
    assert model[1][0].weight.grad.dtype == torch.float32


@on_ranks
def test_checkpoints_and_summoning(tmp_path):
    plain, model = in_float8(build()), by_layer(in_float8(build()))
    train(plain, model, steps=1)
    save_checkpoint(tmp_path, model)
    with torch.device("meta"):
        empty = in_float8(build())
    load_checkpoint(tmp_path, by_layer(empty, device_id=model[0].weight.device))
    with summon_full_params(empty), torch.no_grad():
        assert type(empty[1][0].weight) is type(plain[1][0].weight)
        for each in (plain, empty):
            each[1][0].weight.mul_(2)
    train(plain, empty, steps=1)


@on_wire
def test_a_tied_embedding_a_plain_state_dict_and_a_late_conversion():
    plain, model = in_float8(build()), in_float8(build())
    for each in (plain, model):
        each[1][0].table = nn.Embedding(WIDTH, WIDTH)
        each[1][0].table.weight = each[1][0].weight
        each[1][0].register_forward_hook(lambda layer, _, out: out + layer.table(torch.arange(1)))
    load_full_state_dict(by_layer(model), plain.state_dict())
    train(plain, model, steps=1)
    with pytest.raises(ShardingError, match="Convert the model, then shard it"):
        in_float8(by_layer(build()))(batch())


class Halved(torch.Tensor):
    """It travels in float16, in the longer form of the protocol, and arrives as a plain tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        result = func(*tree_map_only(cls, lambda tensor: tensor.inner, args), **kwargs or {})
        return cls(result) if func.__name__ == "detach.default" else result

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(tensors, context, size, stride):
        return Halved(tensors["inner"])

    def fsdp_pre_all_gather(self, mesh, size, stride, module, policy):
        assert (mesh.size(), size, type(module)) == (dist.get_world_size(), (WIDTH, WIDTH), nn.Linear)
        return (self.inner[:, :1].to(torch.int8), self.inner.half()), "note"

    def fsdp_post_all_gather(self, outputs, note, dtype, *, out=None):
        assert note == "note" and outputs[0].shape == (WIDTH, 1)
        return outputs[1].to(dtype), outputs


@on_wire
def test_another_subclass_and_a_write_to_what_it_sent():
    plain, model = build().half().float(), build().half().float()
    model[1][0].weight = nn.Parameter(Halved(model[1][0].weight.detach()))
    by_layer(model)
    x = batch() * 0 + 1
    for each in (plain, model):
        loss_of(each(x)).backward()
    assert_close(whole(model[1][0].weight.grad), whole(plain[1][0].weight.grad))
    model[1][0].register_forward_pre_hook(lambda layer, _: (layer.weight.detach().zero_(), None)[1])
    with pytest.raises(ShardingError, match="fsdp_pre_all_gather"):
        for _ in range(2):
            loss_of(model(x)).backward()


def test_inputs_of_a_gather_that_are_no_tensors_are_refused(wire):
    """torch 2.16 lets a subclass describe each with an `AllGatherInput`."""

    def program():
        model = build()
        model[1][0].weight = nn.Parameter(Halved(model[1][0].weight.detach()))
        describing = mock.patch.object(Halved, "fsdp_pre_all_gather", lambda self, mesh: ([{"dim": 1}], None))
        with describing, pytest.raises(ShardingError, match="fsdp_pre_all_gather returned a dict"):
            by_layer(model)(batch())

    with wire.fresh(2) as run:  # An error in the middle of a gather ends the ranks' connection.
        run(program)


@on_wire
def test_a_subclass_that_trains_in_its_quantized_form_is_refused():
    model = build()
    quantize_(model, int8_weight_only_quantized_training())
    kind = type(model[0].weight)
    with pytest.raises(ShardingError, match="does not hold one plain weight"):
        by_layer(model)
    assert type(model[0].weight) is kind


@on_wire
def test_precomputed_scales_spare_the_gathers_their_all_reduce():
    plain, model = in_float8(build()), in_float8(build())
    with torch.accelerator.device_index(here().index) if on_accelerator() else contextlib.nullcontext():
        for module in (*model[1:], model):
            fsdp2.fully_shard(module, mesh=world())
        optimizers = [torch.optim.SGD(each.parameters(), 0.5) for each in (plain, model)]
        for _ in range(2):
            precompute_float8_dynamic_scale_for_fsdp(model)
            x = batch()
            with mock.patch.object(fsdp_utils, "hp_tensor_to_float8_dynamic", side_effect=AssertionError):
                for each, optimizer in zip((plain, model), optimizers, strict=True):
                    loss_of(each(x)).backward()
                    optimizer.step()
                    optimizer.zero_grad()
        assert_close(*([whole(param) for param in each.parameters()] for each in (plain, model)))


@pytest.mark.transports("collectives")
@on_wire
def test_an_nf4_weight_in_a_state_dict_is_gathered_by_its_hooks_as_torchtune_does():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 256, bias=False, dtype=torch.bfloat16))
    want = to_nf4(model[0].weight.detach()).get_original_weight()
    model[0].weight = nn.Parameter(to_nf4(model[0].weight.detach()), requires_grad=False)
    entry = fsdp2.fully_shard(model, mesh=world()).state_dict()["0.weight"]
    local, mesh = entry._local_tensor, entry.device_mesh
    assert isinstance(local, NF4Tensor) and not hasattr(model[0].weight, "_local_tensor")
    parts, metadata = local.fsdp_pre_all_gather(mesh)
    gathered = [part.new_empty(2 * len(part), *part.shape[1:]) for part in parts]
    for full, part in zip(gathered, parts, strict=True):
        dist.all_gather(list(full.chunk(2)), part, mesh.get_group())
    assert torch.equal(
        local.fsdp_post_all_gather(gathered, metadata, local.dtype)[0].get_original_weight(), want
    )
