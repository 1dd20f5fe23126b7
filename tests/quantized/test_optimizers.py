"""8-bit and 4-bit optimizers, against the same ones in one plain process."""

import copy
import functools
import io

import bitsandbytes as bnb
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchao.optim as ao
from support.models import batch, loss_of
from support.ranks import on_ranks, on_wire, square_mesh
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.testing import assert_close

from composable_fsdp import (
    MixedPrecision,
    ShardingError,
    ShardingStrategy,
    distribute_optimizer,
    fully_shard,
    join,
    load_checkpoint,
    save_checkpoint,
)
from composable_fsdp._runtime.units.lookup import units_in
from composable_fsdp._tree import leaves
from composable_fsdp.testing import whole

ADAM = {"lr": 1e-3, "eps": 1e-4}
OPTIMIZERS = {
    "bnb adamw": functools.partial(bnb.optim.AdamW8bit, **ADAM),
    "ao 8": functools.partial(ao.AdamW8bit, **ADAM),
    "ao 4": functools.partial(ao.AdamW4bit, **ADAM),
    "ao fp8": functools.partial(ao.AdamFp8, **ADAM),
    "bnb ademamix": functools.partial(bnb.optim.AdEMAMix8bit, **ADAM),
    "bnb rmsprop": functools.partial(bnb.optim.RMSprop8bit, **ADAM),
    "bnb 32": functools.partial(bnb.optim.AdamW32bit, **ADAM),
    "bnb lars": functools.partial(bnb.optim.LARS, lr=0.1, momentum=0.9),
}
BOTH = ["bnb adamw", "ao 8"]


def build():
    """On two ranks each part of the middle weight is whole blocks, and below the size that is quantized."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 96), nn.Tanh(), nn.Linear(96, 1))


def by_layer(model, **options):
    return fully_shard(model, policy={nn.Linear}, **options)


def started(name, shard=by_layer):
    model = shard(build())
    return model, OPTIMIZERS[name](model.parameters())


def plainly(model):
    return model


def train(model, optimizer, steps=range(3), *, spread=False):
    """With `spread` each rank takes its share of the batch."""
    for step in steps:
        torch.manual_seed(step)
        batches = [batch() for _ in range(2)]
        mine = [batches[dist.get_rank() % 2]] if spread else batches
        (sum(loss_of(model(x)) for x in mine) / len(mine)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [whole(param) for param in model.parameters()]


def state_bytes(optimizer):
    def plain(tensor):
        names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "codes") else ()
        return [getattr(tensor, name) for name in names] or [tensor]

    found = [leaf for leaf in leaves(list(optimizer.state.values())) if torch.is_tensor(leaf)]
    return sum(piece.nbytes for tensor in found for piece in plain(tensor) if piece.shape != (256,))


@pytest.mark.parametrize("name", OPTIMIZERS)
@on_ranks
def test_the_weights_are_those_of_one_process(name):
    plain, sharded = started(name, plainly), started(name)
    for got, want in zip(train(*sharded, spread=True), train(*plain), strict=True):
        assert (got - want).abs().mean() < 2e-7  # The last bit of a gradient may round one moment otherwise.
    if name != "bnb lars":  # It takes norms of the wholes.
        assert state_bytes(sharded[1]) < 0.6 * state_bytes(plain[1])


@pytest.mark.parametrize("name", BOTH)
@on_wire
def test_a_step_sends_nothing_and_takes_a_closure(name):
    (model, optimizer), plain = started(name), started(name, plainly)
    loss_of(model(batch())).backward()
    channel = next(units_in(model)).runtime.comm.control
    before = channel.messages
    optimizer.step()
    assert channel.messages == before
    model, optimizer = started(name)
    x = batch()
    for each, stepper in (plain, (model, optimizer)):

        def closure(each=each, stepper=stepper):
            stepper.zero_grad()
            (loss := loss_of(each(x.new_ones(x.shape)))).backward()
            return loss

        assert stepper.step(closure) > stepper.step(closure=closure)
    assert_close(list(map(whole, model.parameters())), list(map(whole, plain[0].parameters())))


WAYS = {
    "flat": {"flatten_parameters": True},
    "offload": {"cpu_offload": True},
    "cache": {"weight_cache": "1MiB"},
    "no_shard": {"strategy": ShardingStrategy.NO_SHARD},
    "low-precision gradients": {
        "mixed_precision": MixedPrecision(param_dtype=torch.float64, keep_low_precision_grads=True)
    },
}


@pytest.mark.parametrize("way", WAYS)
@on_ranks
def test_with_other_features(way):
    for name in BOTH:
        sharded = started(name, functools.partial(by_layer, **WAYS[way]))
        assert_close(train(*sharded, spread=True), train(*started(name, plainly)), atol=5e-4, rtol=0)


@on_wire
def test_a_rank_that_has_joined_steps_too():
    for name in BOTH:
        model, optimizer = started(name)
        with join(model):
            train(model, optimizer, range(1))
        before = list(map(whole, model.parameters()))
        with join(model):
            for _ in range(2 * dist.get_rank()):
                loss_of(model(batch())).backward()
                optimizer.step()
                optimizer.zero_grad()
        assert all(
            (old != whole(new)).float().mean() > 0.9
            for old, new in zip(before, model.parameters(), strict=True)
        )


@on_wire
def test_an_override_of_bitsandbytes_holds():
    model, optimizer = started("bnb adamw")
    manager = bnb.optim.GlobalOptimManager.get_instance()
    manager.register_module_override(model[2], "weight", {"optim_bits": 32})
    try:
        train(model, optimizer)
    finally:
        manager.initialize()
    assert optimizer.state[model[2].weight]["state1"].dtype == torch.float32


def save_halfway(name, folder, shard):
    run = started(name, shard)
    train(*run, range(2))
    save_checkpoint(folder, *run)
    return train(*run, range(2, 4))


def resume(name, folder, shard, with_state=True):
    run = started(name, shard)
    load_checkpoint(folder, *run[: 1 + with_state], restore_rng=False)
    return train(*run, range(2, 4))


@pytest.mark.transports("collectives", "simulated")
@pytest.mark.parametrize("name", ["bnb adamw", "ao 4", "bnb ademamix", "ao fp8"])
def test_a_checkpoint_resumes_exactly_and_at_other_sizes_closely(ranks, tmp_path, name):
    unbroken = ranks(save_halfway, name, tmp_path / "two", by_layer)[0]
    assert_close(ranks(resume, name, tmp_path / "two", by_layer)[0], unbroken, atol=0, rtol=0)
    afresh = ranks(resume, name, tmp_path / "two", by_layer, False)[0]

    def close(weights):
        assert (weights[2] - unbroken[2]).abs().mean() < (afresh[2] - unbroken[2]).abs().mean() / 4

    close(ranks(resume, name, tmp_path / "two", by_layer, world=3)[0])
    close(ranks(resume, name, tmp_path / "two", plainly)[0])
    ranks(save_halfway, name, tmp_path / "plain", plainly)
    close(ranks(resume, name, tmp_path / "plain", by_layer)[0])


@pytest.mark.parametrize("name", BOTH)
@on_wire
def test_scalars_flat_parts_and_state_that_was_only_looked_at(name, tmp_path):
    def with_more(shard, model):
        model[0].gain, model[0].spare = (nn.Parameter(model[0].bias.new_ones(())) for _ in range(2))
        model[0].register_forward_hook(lambda layer, _, output: output * layer.gain)
        return shard(model)

    run = started(name, functools.partial(with_more, plainly))
    train(*run, range(2))
    assert not run[1].state[run[0][0].spare]
    save_checkpoint(tmp_path, *run)
    flat = functools.partial(with_more, functools.partial(fully_shard, flatten_parameters=True))
    assert_close(resume(name, tmp_path, flat), train(*run, range(2, 4)), atol=3e-4, rtol=0)


@on_wire(world=4)
@pytest.mark.cpu_only(reason="its meshes are on the CPU")
def test_state_moves_between_meshes(tmp_path):
    def parallel(model):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model[2], mesh["tp"], RowwiseParallel(input_layouts=Replicate()))
        return by_layer(model, mesh=mesh["dp"])

    hybrid = functools.partial(by_layer, mesh=square_mesh())
    for name, (before, after) in zip(BOTH, [(parallel, hybrid), (hybrid, parallel)], strict=True):
        unbroken = save_halfway(name, tmp_path / name, before)
        assert_close(resume(name, tmp_path / name, after), unbroken, atol=3e-4, rtol=0)


@on_wire
def test_distribute_optimizer_takes_them_and_their_checkpoints(tmp_path):
    for name in BOTH:
        unbroken, model = save_halfway(name, tmp_path / name, by_layer), by_layer(build())
        optimizer = distribute_optimizer(OPTIMIZERS[name], model.parameters())
        load_checkpoint(tmp_path / name, model, optimizer)
        assert_close(train(model, optimizer, range(2, 4)), unbroken, atol=3e-4, rtol=0)


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.cpu_only(reason="torch's checkpoints need the rank's device to be the current one")
@on_wire
def test_the_optimizers_own_state_dicts(name, tmp_path):
    model, optimizer = started(name)
    train(model, optimizer, range(2))
    weights, own = copy.deepcopy(model.state_dict()), io.BytesIO()
    torch.save(optimizer.state_dict(), own)
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    wholes = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    wholes = {**optimizer.state_dict(), "state": dict(enumerate(wholes["state"].values()))}
    torch.save(wholes, as_one_process := io.BytesIO())
    unbroken = train(model, optimizer, range(2, 4))

    def resumed(content=None):
        model, optimizer = started(name)
        model.load_state_dict(weights)
        if content:
            optimizer.load_state_dict(torch.load(io.BytesIO(content)))
        else:
            dcp.load(state := get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
            set_optimizer_state_dict(model, optimizer, state)
        return train(model, optimizer, range(2, 4))

    texts = [None, None]
    dist.all_gather_object(texts, own.getvalue())
    assert_close(resumed(texts[dist.get_rank()]), unbroken, atol=0, rtol=0)
    assert_close(resumed(), unbroken, atol=0, rtol=0)
    assert_close(resumed(as_one_process.getvalue()), unbroken, atol=3e-4, rtol=0)
    with pytest.raises(ShardingError, match="state for another part"):
        resumed(texts[0])
    optimizer.load_state_dict(torch.load(io.BytesIO(texts[0])))
    with pytest.raises(ShardingError, match="state for another part"):
        save_checkpoint(tmp_path / "wrong", model, optimizer)


@on_wire(world=4)
def test_random_rounding_is_refused_where_ranks_store_the_same_part():
    model = by_layer(build().bfloat16(), mesh=square_mesh())
    optimizer = ao.AdamW8bit(model.parameters(), bf16_stochastic_round=True)
    loss_of(model(batch().bfloat16())).backward()
    with pytest.raises(ShardingError, match="bf16_stochastic_round"):
        optimizer.step()


@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize("name", BOTH)
@pytest.mark.cpu_only(reason="torch's checkpoints need the rank's device to be the current one")
@on_wire
def test_a_full_state_dict_loads_back_through_torch(name, broadcast):
    model, optimizer = started(name)
    train(model, optimizer, range(2))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    weights = copy.deepcopy(model.state_dict())
    torch.save(get_optimizer_state_dict(model, optimizer, options=options), file := io.BytesIO())
    unbroken = train(model, optimizer, range(2, 4))
    model, optimizer = started(name)
    given = {} if broadcast and dist.get_rank() else torch.load(io.BytesIO(file.getvalue()))
    if broadcast and name == "ao 8":
        with pytest.raises(ShardingError, match="can't broadcast the quantized state of AdamW8bit"):
            set_optimizer_state_dict(model, optimizer, given, options=options)
        return
    set_optimizer_state_dict(model, optimizer, given, options=options)
    model.load_state_dict(weights)
    assert_close(train(model, optimizer, range(2, 4)), unbroken, atol=3e-4, rtol=0)


@pytest.mark.cpu_only(reason="torch's checkpoints need the rank's device to be the current one")
@on_wire
def test_state_that_torch_has_lost_by_flattening_is_refused():
    model, optimizer = started("ao 8")
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    state = get_optimizer_state_dict(model, optimizer, options=options)
    set_optimizer_state_dict(model, optimizer, state, options=options)
    with pytest.raises(ShardingError, match="flatten_optimizer_state_dict"):
        train(model, optimizer)
