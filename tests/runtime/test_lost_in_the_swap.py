"""What a module or its weights have that the swap for gathered ones must keep, or else refuse."""

import warnings

import pytest
import torch
from support.device import placed
from support.models import WIDTH, Flow, Stack, backward, batch, by_block, by_name, linear, loss_of
from support.ranks import on_ranks
from torch import nn

from composable_fsdp import MixedPrecision, ShardingError, fully_shard, replicate
from composable_fsdp.testing import Twins, whole

COMPILERS = {
    "traced": lambda module: torch.jit.trace(module, batch()),
    "scripted": lambda module: torch.jit.script(module),
}


def with_script(kind, *, frozen=False):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return nn.Sequential(linear(), COMPILERS[kind](linear().requires_grad_(not frozen)), linear())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch has dropped TorchScript.")
@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", COMPILERS)
@on_ranks
def test_torchscript_is_refused_unless_it_is_frozen_or_replicated(kind):
    model = with_script(kind)
    for call in (lambda: fully_shard(model), lambda: fully_shard(model[1])):
        with pytest.raises(ShardingError, match="is TorchScript"):
            call()
    assert {type(param) for param in model.parameters()} == {nn.Parameter}
    Twins(lambda: with_script(kind, frozen=True), by_name("0")).train(backward)
    Twins(lambda: with_script(kind), replicate).train(backward)


def convolutions():
    return nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 3, 1), nn.Conv2d(3, 3, 3))


@pytest.mark.parametrize("when", ["before", "after"])
@on_ranks
def test_channels_last_weights_reach_the_forward_as_such(when):
    def convert(model):
        return model.to(memory_format=torch.channels_last)

    twins = Twins(lambda: convert(convolutions()) if when == "before" else convolutions(), by_name("0", "2"))
    seen = []
    for model in twins:
        convert(model)
        for layer in (model[0], model[2]):
            layer.register_forward_pre_hook(lambda m, _: seen.append(m.weight.stride()))
    twins.train(lambda model, _: loss_of(model(torch.randn(2, 2, 4, 4))).backward())
    assert set(seen) == {(18, 1, 6, 2), (4, 1, 4, 4)}


@on_ranks
def test_a_model_may_become_channels_last_between_steps():
    twins, seen = Twins(convolutions, by_name("0", "2")), []
    twins.model[0].register_forward_pre_hook(lambda m, _: seen.append(m.weight.is_contiguous()))
    for memory_format in torch.contiguous_format, torch.channels_last:
        for model in twins:
            model.to(memory_format=memory_format)
        twins.train(lambda model, _: loss_of(model(torch.randn(2, 2, 4, 4))).backward(), steps=1)
    assert seen == [True, False]


@on_ranks
def test_a_forward_may_edit_a_channels_last_weight():
    def flow(m, x):
        m.conv.weight.data.clamp_(-0.05, 0.05)
        return m.conv(x)

    def build():
        return Flow(flow, conv=nn.Conv2d(2, 4, 3)).to(memory_format=torch.channels_last)

    Twins(build).train(lambda model, _: loss_of(model(torch.randn(2, 2, 4, 4))).backward())


@on_ranks
def test_a_lasting_cast_inside_forward_is_refused():
    model = fully_shard(Flow(lambda m, x: m.a.double()(x.double()), a=linear()))
    with pytest.raises(ShardingError, match=r"a\.(weight|bias) is sharded, so it can't be cast"):
        model(batch())
    assert model.a.weight.dtype == torch.float32
    assert model.double()(batch()).dtype == torch.float64


@on_ranks
def test_a_step_in_the_accumulators_hook_is_refused():
    model = by_block()(Stack())
    optimizer, weight = torch.optim.SGD([model.head.weight], 0.1), model.head.weight
    weight.view_as(weight).grad_fn.next_functions[0][0].register_hook(lambda *_: optimizer.step())
    with pytest.raises(ShardingError, match=r"steps head\.weight in the middle of backward"):
        backward(model)


@pytest.mark.cpu_only
@on_ranks
def test_layers_may_be_swapped_for_quantization_aware_ones():
    twins = Twins(lambda: nn.Sequential(nn.Sequential(linear(), nn.Tanh()), linear()), by_name("0", "1"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for model in twins:
            model.qconfig = torch.ao.quantization.QConfig(
                nn.Identity, torch.ao.quantization.default_weight_fake_quant
            )
            torch.ao.quantization.prepare_qat(model, inplace=True)
    for _ in range(2):
        twins.zero_grad()
        twins.run(backward)
        for want, got in zip(*(model.parameters() for model in twins), strict=True):
            torch.testing.assert_close(whole(got.grad), want.grad)


@pytest.mark.parametrize("shard", [by_block(), replicate])
@on_ranks
def test_loads_and_casts_work_when_torch_swaps_parameters(shard):
    twins = Twins(Stack, shard)
    state = Stack().state_dict()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        for model in twins:
            model.load_state_dict(state)
        twins.run(backward)
        for model in twins:
            model.double().float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    twins.assert_same()
    twins.train(backward)


@pytest.mark.parametrize(
    ("stored", "compute"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)]
)
@on_ranks
def test_batch_norm_with_bfloat16_buffers_computes_as_other_layers_do(stored, compute):
    torch.manual_seed(0)
    model = nn.Sequential(linear(), nn.BatchNorm1d(WIDTH)).to(stored)
    model[1].running_mean, model[1].running_var = torch.zeros(WIDTH).bfloat16(), torch.ones(WIDTH).bfloat16()
    x = batch()
    want = 0.1 * model[0](x.to(stored)).float().mean(0)
    fully_shard(model, mixed_precision=MixedPrecision(param_dtype=compute))
    assert model(x).dtype == compute and model[1].running_mean.dtype == torch.bfloat16
    torch.testing.assert_close(model[1].running_mean.float(), want, atol=2e-3, rtol=0.02)


@pytest.mark.parametrize("complete", [True, False])
@on_ranks
def test_a_param_init_fn_may_test_for_the_meta_device(complete):
    def init(module):
        if module.weight.is_meta:
            module.to_empty(device=torch.empty(0).device, recurse=False)
            for param in [module.weight, module.bias][: 1 + complete]:
                nn.init.constant_(param, 0.5)

    model = linear(device="meta")
    fully_shard(model, param_init_fn=init, **placed(model))
    if complete:
        assert model(torch.ones(WIDTH)).tolist() == [3.5] * WIDTH
    else:
        with pytest.raises(ShardingError, match="Nothing initialized bias"):
            model(batch())
