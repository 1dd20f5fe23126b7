"""What a program that comes from FSDP1 brings along: its wrap policies and its static methods."""

import functools
import warnings

import pytest
import torch
from support.models import Block, Stack, backward
from support.ranks import on_wire
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType, wrap

from composable_fsdp import ShardingError, fsdp2, fully_shard

BY_CLASS = functools.partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls={Block})
BY_FUNCTION = functools.partial(wrap.lambda_auto_wrap_policy, lambda_fn=lambda m: isinstance(m, nn.Linear))


def by_size(least):
    return functools.partial(wrap.size_based_auto_wrap_policy, min_num_params=least)


POLICIES = [
    *(BY_CLASS, BY_FUNCTION, functools.partial(wrap._or_policy, policies=[BY_CLASS, BY_FUNCTION])),
    *(by_size(10), by_size(100), by_size(200), wrap.size_based_auto_wrap_policy),
    *(wrap.ModuleWrapPolicy([Block]), wrap.CustomPolicy(lambda module: isinstance(module, nn.Linear))),
]


def in_fsdp1(model, **options):
    return FSDP(model, device_id=torch.device("cpu"), **options)


@on_wire
def test_a_wrap_policy_gives_the_units_that_it_gives_in_fsdp1():
    seen = set()
    for policy in POLICIES:
        theirs, ours = Stack(), Stack()
        names = {module: name for name, module in theirs.named_modules()}
        want = {names[unit.module] for unit in FSDP.fsdp_modules(in_fsdp1(theirs, auto_wrap_policy=policy))}
        fully_shard(ours, policy=policy)
        assert {name for name, module in ours.named_modules() if fully_shard.state(module)} == want
        seen.add(frozenset(want))
    assert len(seen) >= 4


def test_a_policy_that_wraps_everything_trains():
    model = fully_shard(Stack(), policy=wrap.always_wrap_policy)
    backward(model)
    assert all(fully_shard.state(block.up) and block.up.weight.grad is not None for block in model.blocks)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (wrap.transformer_auto_wrap_policy, "transformer_layer_cls.*functools.partial"),
        (functools.partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls={nn.GRU}), "matches no"),
        (wrap.CustomPolicy(lambda m: isinstance(m, Block) and {"cpu_offload": None}), "blocks.0 settings"),
    ],
)
def test_a_wrap_policy_that_cannot_be_followed_is_refused(policy, message):
    with pytest.raises(ShardingError, match=message):
        fully_shard(Stack(), policy=policy)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_static_methods_fail_with_advice_and_torchs_checkpoints_still_work():
    model = fully_shard(Stack(), policy={Block})
    optimizer, full = torch.optim.SGD(model.parameters()), StateDictType.FULL_STATE_DICT
    calls = [
        ("summon_full_params", lambda: FSDP.summon_full_params(model).__enter__()),
        ("summon_full_params", lambda: FSDP.summon_full_params(model.blocks[0], recurse=False).__enter__()),
        ("state_dict_type", lambda: FSDP.state_dict_type(model, full).__enter__()),
        ("set_state_dict_type", lambda: FSDP.set_state_dict_type(model, full)),
        ("get_state_dict_type", lambda: FSDP.get_state_dict_type(model)),
        ("optim_state_dict", lambda: FSDP.optim_state_dict(model, optimizer)),
        ("full_optim_state_dict", lambda: FSDP.full_optim_state_dict(model, optimizer)),
        ("optim_state_dict_to_load", lambda: FSDP.optim_state_dict_to_load(model, optimizer, {})),
    ]
    for name, call in calls:
        with pytest.raises(ShardingError, match=rf"Parallel\.{name} is for FSDP1.*Use composable_fsdp"):
            call()
    assert FSDP.fsdp_modules(model) == []
    assert get_model_state_dict(model).keys() == Stack().state_dict().keys()


@on_wire
def test_a_program_that_stays_on_fsdp1_is_told_so_while_the_adapter_is_installed():
    fsdp2.install()
    try:
        with pytest.warns(UserWarning, match="FSDP1.*still runs on torch's engine"):
            in_fsdp1(Stack())
    finally:
        fsdp2.uninstall()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        in_fsdp1(Stack())
