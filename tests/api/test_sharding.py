"""What `fully_shard` leaves on a model, and what it refuses."""

import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.device import here, placed
from support.models import Block, Flow, Stack, backward, by_block, linear
from support.ranks import on_ranks, on_wire
from support.spy import runtime_of
from torch import nn
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from composable_fsdp import (
    CPUOffload,
    MixedPrecision,
    PostLocalSGD,
    RankMismatchError,
    ShardingError,
    _FSDPState,
    _get_fsdp_states,
    fully_shard,
    replicate,
)
from composable_fsdp._api import arguments
from composable_fsdp.testing import Twins, whole

POLICIES = [{Block}, lambda module: isinstance(module, Block), ModuleWrapPolicy({Block}), "auto"]


def snapshot(model):
    modules = [
        (type(m), set(vars(m)), len(m._forward_pre_hooks), len(m._forward_hooks)) for m in model.modules()
    ]
    return modules, [(name, id(p), type(p)) for name, p in model.named_parameters()]


@on_ranks
def test_every_form_of_policy_makes_the_same_units():
    for policy in POLICIES:
        model = Stack()
        before = [(name, id(param)) for name, param in model.named_parameters()]
        assert fully_shard(model, policy=policy) is model and type(model) is Stack
        assert [(name, id(param)) for name, param in model.named_parameters()] == before
        names = [handle.name for handle in fully_shard.state(model)._handles]
        assert names == ["blocks.0", "blocks.1", "blocks.2", "Stack"]


@on_wire
def test_states_are_found_depth_first_and_share_one_runtime():
    model = Stack()
    fully_shard(model.blocks[2].up)
    replicate(model.blocks[2])
    fully_shard(model.blocks[1])
    by_block()(model)
    states = _get_fsdp_states(model)
    assert states == [fully_shard.state(module) for module in (model, model.blocks[1], model.blocks[2].up)]
    assert all(isinstance(state, _FSDPState) and state._runtime is states[0]._runtime for state in states)
    assert [len(state._handles) for state in states] == [2, 1, 1]
    assert fully_shard.state(model.blocks[0]) is states[0]
    assert (
        fully_shard.state(model.stem) is fully_shard.state(model.blocks[2]) is replicate.state(model) is None
    )
    assert len(replicate.state(model.blocks[2])._handles) == 1
    twin = copy.deepcopy(model)
    assert [len(state._handles) for state in _get_fsdp_states(twin)] == [2, 1, 1]


@on_ranks
def test_attributes_of_parameters_survive():
    model = Flow(lambda m, x: m.a(x) * m.a.weight.factor, a=linear())
    model.a.weight.factor = 0
    assert not fully_shard(model)(torch.ones(6)).any() and model.a.weight.factor == 0


REFUSED = [
    ({"policy": {nn.Conv2d}}, "policy matches no submodule"),
    ({"policy": "blocks"}, "policy must be"),
    ({"policy": {int}}, "subclass of nn.Module"),
    ({"policy": lambda module, recurse, count: True}, "recurse and nonwrapped_numel"),
    ({"policy": lambda module, name: True}, "one argument"),
    ({"strategy": "zero3"}, "strategy must be"),
    ({"mixed_precision": torch.bfloat16}, "mixed_precision must be"),
    ({"cpu_offload": "yes"}, "cpu_offload must be"),
    ({"ignored_modules": [nn.Linear(1, 1)]}, "not inside the module"),
    ({"ignored_params": "stem"}, "ignored_params must be"),
    ({"device_id": "gpu"}, "device_id='gpu' can't be used"),
    ({"device_id": "meta"}, "device_id='meta' can't be used"),
    ({"param_init_fn": 3}, "param_init_fn must be"),
    ({"flatten_parameters": 1}, "flatten_parameters must be"),
    ({"shard_size_multiple": 0}, "shard_size_multiple must be"),
    ({"prefetch": -1}, "prefetch must be"),
    ({"prefetch": True}, "prefetch must be"),
    ({"reduce_op": "max"}, "reduce_op must be"),
    ({"mesh": 2}, "mesh must be"),
    ({"process_group": [0, 1]}, "process_group must be"),
    ({"mesh": 1, "process_group": 1}, "not both"),
]


@on_wire
def test_a_bad_argument_is_named_and_changes_nothing():
    model = Stack()
    before = snapshot(model)
    for options, message in REFUSED:
        with pytest.raises(ShardingError, match=rf"fully_shard\(Stack\): .*{message}"):
            fully_shard(model, **options)
        assert snapshot(model) == before
    with pytest.raises(ShardingError, match=r"takes an nn\.Module, not a list"):
        fully_shard([model])
    with (
        mock.patch.dict("os.environ", COMPOSABLE_FSDP_TRANSPORT="mpi"),
        pytest.raises(ShardingError, match="'mpi'"),
    ):
        fully_shard(model)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MixedPrecision(param_dtype=torch.int8), "param_dtype must be a floating-point"),
        (lambda: MixedPrecision(keep_low_precision_grads=True), "needs a param_dtype"),
        (lambda: CPUOffload(offload_params="yes"), "offload_params must be"),
        (lambda: PostLocalSGD(start_step=-1), "start_step must be"),
    ],
)
def test_options_check_their_fields(make, message):
    with pytest.raises(ShardingError, match=message):
        make()


@on_wire
def test_a_second_call_on_a_module_or_inside_it_is_refused():
    model = by_block()(Stack())
    before = snapshot(model)
    for call, module, message in [
        (fully_shard, model, "Stack is already sharded"),
        (fully_shard, model.blocks[1], r"blocks\.1 is already sharded"),
        (replicate, model.blocks[1], r"blocks\.1 is already sharded, so it can't also be replicated"),
        (fully_shard, model.blocks[1].up, r"blocks\.1\.up lies in blocks\.1.*children first"),
        (replicate, model.stem, "stem lies in Stack"),
    ]:
        with pytest.raises(ShardingError, match=message):
            call(module)
    assert snapshot(model) == before


@on_ranks
def test_parameters_that_cannot_be_sharded_are_named():
    class Packed(nn.Parameter):
        pass

    lazy, packed, overlapping = Stack(), Stack(), Stack()
    lazy.head = nn.LazyLinear(3)
    packed.head.weight = Packed(torch.ones(6, 6))
    overlapping.head.weight = nn.Parameter(overlapping.stem.weight.data.t())
    for model, message in (
        (lazy, "head.weight is lazy"),
        (packed, "head.weight is a Packed"),
        (overlapping, "share memory"),
    ):
        before = snapshot(model)
        with pytest.raises(ShardingError, match=message):
            by_block()(model)
        assert snapshot(model) == before
    by_block(ignored_params=[packed.head.weight])(packed)


@on_ranks(world=3)
def test_models_that_differ_between_ranks_are_named_on_all():
    odd = dist.get_rank() == 2
    frozen = Stack()
    frozen.head.bias.requires_grad_(not odd)
    for model, options, message in [
        (
            Stack(hidden=7 + odd),
            {},
            r"blocks\.0\.up\.weight is torch\.float32 \(7, 6\).* rank 0, but .*\(8, 6\).* rank 2",
        ),
        (Stack(3 - odd), {}, r"blocks\.2.* absent on rank 2"),
        (frozen, {}, r"head\.bias .*frozen on rank 2"),
        (Stack(), {"prefetch": int(odd)}, r"prefetch of blocks\.0 is 0 on rank 0, but 1 on rank 2"),
    ]:
        before = snapshot(model)
        with pytest.raises(RankMismatchError, match=message):
            by_block(**options)(model)
        assert snapshot(model) == before


@on_ranks
def test_sync_module_states_takes_the_first_ranks_values():
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(linear(), nn.BatchNorm1d(6))
        model[1].running_mean.normal_()
        return model

    for device in (here(), "meta"):
        with torch.device(device if dist.get_rank() else here()):
            model = build(dist.get_rank())
        fully_shard(model, sync_module_states=True, **placed(model))
        for got, want in zip(
            (*model.parameters(), *model.buffers()),
            (*build(0).parameters(), *build(0).buffers()),
            strict=True,
        ):
            torch.testing.assert_close(whole(got), want)
        backward(model)


@on_ranks
def test_ignored_parameters_stay_each_ranks_own_also_under_a_later_parent():
    twins = Twins(Stack, lambda model: None)
    model = twins.model
    fully_shard(
        model.blocks[0], ignored_params=[model.blocks[0].up.bias], ignored_modules=[model.blocks[0].norm]
    )
    by_block(ignored_modules=[model.blocks[1]])(model)
    torch.manual_seed(twins.rank)
    x = torch.randn(4, 6)
    for twin in twins:
        twin(x).sum().backward()
    ignored = {name for name, param in model.named_parameters() if type(param) is nn.Parameter}
    assert ignored == {"blocks.0.up.bias", "blocks.0.norm.weight", "blocks.0.norm.bias"} | {
        f"blocks.1.{name}" for name, _ in Block().named_parameters()
    }
    for name in ignored:
        torch.testing.assert_close(*(twin.get_parameter(name).grad for twin in twins))


@on_ranks
def test_gradients_are_summed_on_request():
    Twins(Stack, by_block(reduce_op="sum"), mean=False).train(backward)
    Twins(Stack, lambda model: replicate(model, reduce_op="sum"), mean=False).train(backward)


@pytest.mark.cpu_only("It pretends to have an accelerator.")
@on_wire
def test_a_cpu_module_beside_an_accelerator_gets_one_warning():
    with (
        mock.patch("torch.accelerator.is_available", return_value=True),
        mock.patch.object(arguments, "_warned", False),
    ):
        fully_shard(linear(), device_id="cpu")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = by_block()(Stack())
            fully_shard(linear())
    assert ["device_id" in str(warning.message) for warning in caught] == [True]
    assert model.stem.weight.device.type == "cpu"


def test_without_a_launcher_the_world_is_one_rank():
    twins = Twins(Stack, by_block())
    twins.train(backward)
    assert runtime_of(twins.model).comm.size == 1 and not dist.is_initialized()


def test_options_take_their_fields_by_position_too():
    low = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    assert MixedPrecision(torch.bfloat16, torch.float32) == low
    assert not CPUOffload(False).offload_params and PostLocalSGD(3).start_step == 3
