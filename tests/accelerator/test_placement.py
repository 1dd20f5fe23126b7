"""Which device each tensor is on: inputs, filled weights, and weights that cuDNN wants to move."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import accelerator
from support.device import here, on_current_device
from support.models import Block, Flow, Stack, backward, batch, by_block, by_name, linear, loss_of
from support.ranks import on_accelerators, on_simulator, square_mesh
from torch import nn
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

from composable_fsdp import MixedPrecision, ShardingStrategy, checkpoint_module, fully_shard, replicate
from composable_fsdp.testing import Twins, whole


@pytest.mark.parametrize("precision", [None, MixedPrecision(torch.float64)], ids=["plain", "cast"])
@on_accelerators
def test_a_packed_sequence_moves_and_keeps_its_batch_sizes_on_the_host(precision):
    torch.manual_seed(0)
    plain = Flow(lambda m, inputs: m.rnn(inputs["packed"])[0].data, rnn=nn.LSTM(6, 6))
    model = fully_shard(copy.deepcopy(plain).cpu(), device_id=here(), mixed_precision=precision)
    packed = rnn.pack_sequence([batch(2).cpu(), batch(3).cpu()], enforce_sorted=False)
    torch.testing.assert_close(model({"packed": packed}).float(), plain({"packed": packed.to(here())}))


RECOMPUTE = {
    "checkpoint": functools.partial(checkpoint, use_reentrant=False),
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "checkpoint_module": lambda module, *args: module(*args),
}


@pytest.mark.parametrize("how", RECOMPUTE)
@on_accelerators
def test_a_host_argument_stays_on_the_host_in_recomputation(how):
    seen = set()

    def scaled(m, x, lengths):
        seen.add(lengths.device.type)
        return m.block(x) * int(lengths[0])

    def build():
        def flow(m, x):
            return RECOMPUTE[how](m.inner, m.first(x), torch.tensor([2], device="cpu"))

        inner = Flow(scaled, block=Block())
        return Flow(
            flow, first=linear(), inner=checkpoint_module(inner) if how == "checkpoint_module" else inner
        )

    Twins(build, by_name("inner", device_id=here())).train(backward)
    assert seen == {"cpu"}


@on_accelerators
def test_the_outermost_units_inputs_are_moved_again_in_recomputation():
    def work(model, rank):
        x = batch()
        loss_of(checkpoint(model, x.cpu() if model is twins.model else x, use_reentrant=False)).backward()

    twins = Twins(Stack, by_block(device_id=here()))
    twins.train(work)


REPLICAS = {
    "replicate": replicate,
    "no shard": functools.partial(fully_shard, strategy=ShardingStrategy.NO_SHARD),
    "hybrid": lambda model, **options: fully_shard(model, mesh=square_mesh(), **options),
}


@pytest.mark.parametrize("way", REPLICAS)
@on_accelerators(world=4)
def test_a_model_from_the_meta_device_is_drawn_from_the_first_ranks_generator_of_the_target(way):
    def build():
        return nn.Sequential(linear(), Block())

    torch.manual_seed(0)
    want = list(build().parameters())
    torch.manual_seed(dist.get_rank())
    with torch.device("meta"):
        model = build()
    REPLICAS[way](model, device_id=here())
    torch.rand(dist.get_rank())
    state = torch.get_device_module(here()).get_rng_state(here())
    model(torch.ones(6))
    torch.testing.assert_close([whole(param) for param in model.parameters()], want, rtol=0, atol=0)
    assert torch.equal(torch.get_device_module(here()).get_rng_state(here()), state)


@on_accelerators
def test_two_models_differ_although_only_the_hosts_generator_has_moved():
    models = []
    for _ in range(2):
        torch.rand(3, device="cpu")
        models.append(fully_shard(linear(device="meta"), device_id=here()))
    first, second = (set(whole(model.weight).flatten().tolist()) for model in models)
    assert not first & second


@on_accelerators
def test_an_initialiser_that_names_no_index_means_the_units_device():
    def init(module):
        module.to_empty(device=here().type).reset_parameters()
        assert module.weight.device == here()

    assert whole(fully_shard(linear(device="meta"), device_id=here(), param_init_fn=init).weight).any()


@on_simulator
def test_ranks_that_all_take_the_first_device_are_told():
    with torch.device("cpu"):
        model = Stack(1)
    with pytest.warns(UserWarning, match="sim:0 is the device of ranks 0, 1, while others .* are idle"):
        fully_shard(model, device_id="sim")
    assert accelerator.devices_used()[0] == 0
    assert on_current_device(lambda: fully_shard(linear(), device_id="sim")).weight.device == here()


def flatten_as_cudnn_does(module):
    """The steps of `RNNBase.flatten_parameters` that follow its test for cuDNN."""
    weights = module._flat_weights
    if all(isinstance(weight, torch.Tensor) for weight in weights):
        assert len({weight.data_ptr() for weight in weights}) == len(weights)
        with torch.no_grad():
            pieces = torch.cat([weight.flatten() for weight in weights]).split([w.numel() for w in weights])
            for weight, piece in zip(weights, pieces, strict=True):
                weight.set_(piece.view_as(weight))


@pytest.mark.parametrize("shard", [by_name("rnn"), by_name(cpu_offload=True), replicate])
@on_accelerators
def test_an_lstm_is_flattened_inside_and_outside_its_forward(shard):
    def flow(m, x):
        m.rnn.flatten_parameters()
        return m.rnn(x)[0]

    def work(model, rank):
        model.rnn.flatten_parameters()
        backward(model)

    method = nn.RNNBase.flatten_parameters if here().type == "cuda" else flatten_as_cudnn_does
    with mock.patch.object(nn.RNNBase, "flatten_parameters", method):
        twins = Twins(lambda: Flow(flow, rnn=nn.LSTM(6, 6, 2)), shard)
        twins.train(work, steps=4)
        copy.deepcopy(twins.model).double()(batch().double())
