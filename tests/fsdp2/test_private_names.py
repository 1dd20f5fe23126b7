"""What NeMo Automodel, axolotl, verl and torchtitan read of FSDP2's private state."""

import copy
import gc
import weakref

import pytest
import torch
from support.adapter import Even, sharded, world
from support.models import backward
from support.ranks import on_wire
from torch import nn
from torch.distributed import _composable_state, fsdp
from torch.distributed.fsdp._fully_shard._fsdp_state import _get_module_fsdp_state

from composable_fsdp import ShardingError, fsdp2

pytestmark = pytest.mark.transports("collectives")


def answers(model):
    found = []
    for module in model.modules():
        state = _get_module_fsdp_state(module)
        found.append((module in _composable_state._module_state_mapping, state is None))
        if state:
            assert state is module._get_fsdp_state()
            group = state._fsdp_param_group
            found += [state._mp_policy, group and group.reshard_after_backward]
            found.append(bool(state._modules_to_run_forward))
    return found


def prepared(shard):
    inner = sharded(Even(), shard, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
    return shard(nn.Sequential(inner), mesh=world())


@on_wire
def test_the_answers_are_fsdp2s_also_for_a_deep_copy():
    ours, torchs = prepared(fsdp2.fully_shard), prepared(fsdp.fully_shard)
    assert answers(ours) == answers(copy.deepcopy(ours)) == answers(torchs)
    for model in (ours, torchs):
        model[0].blocks[0].set_reshard_after_backward(False)
        backward(model)
    assert answers(ours) == answers(torchs)


@on_wire
def test_only_torchtitans_layers_are_told_to_leave_accumulation_to_autograd():
    kinds = [type("Linear", (nn.Linear,), {"__module__": home}) for home in ("torchtitan.models", "another")]
    model = nn.Sequential(*(kind(2, 2) for kind in kinds))
    for layer in model:
        layer.inplace_wgrad_accum = True
    fsdp2.fully_shard(model, mesh=world())
    assert [layer.inplace_wgrad_accum for layer in model] == [False, True]


@on_wire
def test_any_other_name_is_refused_and_the_registry_keeps_no_model_alive():
    model = sharded(Even())
    state = model._get_fsdp_state()
    group = state._fsdp_param_group
    assert not hasattr(group, "fsdp_params")
    for owner, name in ((state, "_lazy_init"), (group, "fsdp_params")):
        with pytest.raises(ShardingError, match=f"{name} is private to torch's FSDP2"):
            getattr(owner, name)
    for owner, name in ((state, "_mp_policy"), (group, "reshard_after_backward"), (group, "_training_state")):
        with pytest.raises(ShardingError, match=f"{name} is private to torch's FSDP2, and can't be set"):
            setattr(owner, name, False)
    model = weakref.ref(model)
    gc.collect()
    assert model() is None
