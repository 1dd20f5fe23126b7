"""torchtune's QLoRA: NF4 weights are sharded on the meta device, and each rank loads its rows."""

import pytest
import torch
import torch.distributed as dist
from quantized.layers import WIDTH, adapted
from support.adapter import on_meta, seeded, world
from support.device import here
from support.models import batch, loss_of
from support.ranks import on_ranks, on_wire
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.testing import assert_close
from torchao.quantization import to_nf4

from composable_fsdp import ShardingError, fsdp2, load_checkpoint, save_checkpoint

KEY = "1.base.weight"


@pytest.fixture(autouse=True)
def _on_the_current_device(monkeypatch):
    monkeypatch.setenv("TEST_ON_CURRENT_DEVICE", "1")


def build():
    model = adapted("torchao nf4", depth=1)
    model[1].base.weight = torch.nn.Parameter(to_nf4(torch.randn(WIDTH, WIDTH) / 16, 32, 64), False)
    return model


def sharded(model):
    fsdp2.fully_shard(model[1], mesh=world())
    return fsdp2.fully_shard(model, mesh=world())


def rows_of(weight):
    rows = weight.detach().chunk(dist.get_world_size())[dist.get_rank()]
    spec = DTensorSpec(world(), (Shard(0),), TensorMeta(weight.shape, weight.stride(), weight.dtype))
    return DTensor(rows, spec, requires_grad=False)


@on_ranks
def test_a_model_from_the_meta_device_loads_rows_and_trains_as_one_process():
    with here():
        plain = seeded(build)
    model = sharded(on_meta(build))
    entry, state = model.state_dict()[KEY], plain.state_dict()
    assert (entry.shape, entry.dtype, entry.placements) == ((WIDTH, WIDTH), torch.float32, (Shard(0),))
    assert (entry._local_tensor.block_size, entry._local_tensor.scaler_block_size) == (32, 64)
    model.load_state_dict(state | {KEY: rows_of(state[KEY])}, assign=True)
    optimizers = [torch.optim.SGD(each.parameters(), 0.5) for each in (plain, model)]
    for x in (batch(), batch()):
        losses = [loss_of(each(x)) for each in (plain, model)]
        assert_close(*losses)
        for loss, optimizer in zip(losses, optimizers, strict=True):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.transports("collectives")
@on_wire
def test_rows_of_other_blocks_are_refused_and_so_is_a_forward_without_any():
    model, state = sharded(on_meta(build)), seeded(build).state_dict()
    other = rows_of(to_nf4(state.pop(KEY).get_original_weight(), 64, 32))
    with pytest.raises(ShardingError, match=f"{KEY} must have values.*quantized as in the model"):
        model.load_state_dict({KEY: other}, strict=False, assign=True)
    model.load_state_dict(state, strict=False, assign=True)
    with pytest.raises(ShardingError, match="still on the meta device"):
        model(batch())


@pytest.mark.transports("collectives")
@on_wire
def test_a_checkpoint_fills_such_a_model_too(tmp_path):
    saved, model, x = sharded(seeded(build)), sharded(on_meta(build)), batch()
    save_checkpoint(tmp_path / "run", saved)
    load_checkpoint(tmp_path / "run", model.to_empty(device=here()))
    assert_close(model(x), saved(x), rtol=0, atol=0)
