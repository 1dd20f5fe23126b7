"""Ranks that load a model in different ways, as in verl and in hybrid jobs that read one replica."""

import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from support.adapter import Even, on_meta, seeded, sharded
from support.device import here
from support.models import backward, batch, loss_of
from support.parallel import batch_of, grid
from support.ranks import on_ranks, on_wire
from torch.distributed import fsdp
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_state import _get_module_fsdp_state
from torch.testing import assert_close

from composable_fsdp import RankMismatchError, ShardingError, fsdp2, full_state_dict, save_checkpoint
from composable_fsdp.testing import Twins


def build():
    model = Even()
    model.head.weight = model.stem.weight
    model.blocks[0].up.requires_grad_(False)
    model.register_buffer("table", torch.arange(3.0), persistent=False)
    return model


def on_first_rank():
    return on_meta(build) if dist.get_rank() else seeded(build)


def loaded_from_first_rank(shard=fsdp2.fully_shard, *, offload=False, **options):
    model = on_first_rank()
    state = model.state_dict()
    sharded(model, shard, **options, **{"offload_policy": fsdp.CPUOffloadPolicy(False)} if offload else {})
    model.to_empty(device=here()) if dist.get_rank() else model.to(here(), non_blocking=True)
    how = states.StateDictOptions(full_state_dict=True, cpu_offload=offload, broadcast_from_rank0=True)
    states.set_model_state_dict(model, state, options=how)
    dist.broadcast(model.table, 0)
    if offload:
        model.to("cpu", non_blocking=True)
        model.table = model.table.to(here())
    return model


def assert_trains_as_one_process(model):
    twins = Twins(lambda: seeded(build), lambda model: None)
    twins.model, twins.optimizers[1] = (
        model,
        type(twins.optimizers[0])(model.parameters(), **twins.optimizers[0].defaults),
    )
    twins.train(backward, 2)


@pytest.mark.parametrize("offload", [False, True])
@on_ranks
def test_a_model_that_only_the_first_rank_has_is_broadcast(offload):
    assert_trains_as_one_process(loaded_from_first_rank(offload=offload))


@on_ranks
def test_local_shards_from_before_the_first_forward_follow_their_parameter():
    model = loaded_from_first_rank()
    weight = model.stem.weight
    kept = [weight._local_tensor, weight.detach().to_local(), model.state_dict()["stem.weight"]._local_tensor]
    before = kept[0].clone()
    assert_trains_as_one_process(model)
    assert not torch.equal(weight._local_tensor, before)
    assert_close(kept, [weight._local_tensor] * 3)


@pytest.mark.transports("collectives")
@on_wire(world=4)
def test_such_a_model_may_have_replicas():
    assert_trains_as_one_process(loaded_from_first_rank(mesh=grid(replicate=2, shard=2)))


@pytest.mark.cpu_only("torch would broadcast on the host to ranks that have no device yet")
@pytest.mark.parametrize("empties", [False, True])
@on_wire
def test_the_first_rank_need_not_move_its_model(empties):
    model = on_first_rank()
    state = model.state_dict()
    sharded(model).float()
    if dist.get_rank() and empties:
        model.to_empty(device=here())
    model.table = torch.arange(3.0)
    how = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch")  # It has to guess the device.
        states.set_model_state_dict(model, state, options=how)
    assert_trains_as_one_process(model)


@on_wire
def test_shards_that_nothing_has_filled_are_refused_on_all_ranks():
    model = sharded(on_first_rank())
    with pytest.raises(ShardingError, match="still on the meta device"):
        model(batch())
    model.to_empty(device=here()) if dist.get_rank() else model.to(here())
    for _ in range(2):
        with pytest.raises(ShardingError, match=r"Rank 1 has no values for blocks\.0"):
            model(batch())


@on_wire
def test_a_save_before_the_first_forward_checks_the_load_too(tmp_path):
    model = sharded(on_first_rank())
    model.to_empty(device=here()) if dist.get_rank() else model.to(here())
    for save in (full_state_dict, functools.partial(save_checkpoint, tmp_path / "run")):
        with pytest.raises(ShardingError, match=r"Rank 1 has no values for blocks\.0"):
            save(model)
    assert not (tmp_path / "run").exists()
    model = loaded_from_first_rank()
    assert_close(full_state_dict(model, rank0_only=False), seeded(build).state_dict(), check_device=False)
    assert_trains_as_one_process(model)


def with_one_replica_loaded(loaders, *, assign=False):
    mesh = grid(replicate=2, shard=dist.get_world_size() // 2)
    state = sharded(seeded(build), mesh=mesh).state_dict()
    model = sharded(on_meta(build) if assign else seeded(build, 1), mesh=mesh)
    if dist.get_rank() in loaders:
        model.load_state_dict(state, assign=assign)
    elif assign:
        model.to_empty(device=here())
    model.table = torch.arange(3.0)
    return model, mesh.get_group("replicate")


@pytest.mark.transports("collectives", "shared-memory")
@pytest.mark.parametrize("assign", [False, True])
@on_ranks(world=4)
def test_one_replica_loads_and_broadcasts_its_shards(assign):
    model, replicas = with_one_replica_loaded([0, 1], assign=assign)
    for param in model.parameters():
        dist.broadcast(param.detach().to_local(), group=replicas, group_src=0)
    assert_trains_as_one_process(model)


@pytest.mark.transports("collectives")
@on_wire(world=4)
def test_a_load_that_reaches_only_some_ranks_is_refused():
    for loaders, message in (([0, 1], "hold copies of"), ([0, 2], "have not loaded the same parameters")):
        model, _ = with_one_replica_loaded(loaders)
        with pytest.raises(RankMismatchError, match=message):
            full_state_dict(model)
        with pytest.raises(RankMismatchError, match=message):
            model(batch())


def park(model, optimizer, device):
    """Between its phases, verl moves the model and the optimizer's state."""
    for state in filter(None, map(_get_module_fsdp_state, model.modules())):
        if state._fsdp_param_group is not None:
            state._fsdp_param_group._training_state = TrainingState.IDLE
    model.reshard()
    model.to(device)
    for state in optimizer.state.values():
        state.update({key: value.to(device) for key, value in state.items() if key != "step"})


def reinforce(shard, offload):
    """verl's phases: send weights to the rollout, score with the actor and the reference, and update."""
    actor, reference = (loaded_from_first_rank(shard, offload=each) for each in (offload, True))
    optimizer, log = torch.optim.AdamW(actor.parameters(), 0.05, eps=1e-3), []
    for step in range(3):
        park(actor, optimizer, "cpu" if offload else here())
        log.append({key: value.to(here()).full_tensor().cpu() for key, value in actor.state_dict().items()})
        rows = batch_of(dist.get_rank(), step)
        with torch.no_grad():
            old, anchor = actor(rows), reference(rows)
        actor.reshard(), reference.reshard()
        for part in (slice(0, 2), slice(2, 4)):
            new = actor(rows[part])
            loss = -(new - old[part]).exp().mean() + loss_of(new - anchor[part])
            loss.backward()
            log.append(loss.item())
        log.append(torch.nn.utils.clip_grad_norm_(actor.parameters(), 0.1).full_tensor().item())
        optimizer.step()
        optimizer.zero_grad()
        park(actor, optimizer, "cpu")
    return log


@pytest.mark.parametrize("offload", [False, True])
@on_ranks
def test_a_program_with_verls_phases_has_fsdp2s_losses(offload):
    ours, torchs = (reinforce(shard, offload) for shard in (fsdp2.fully_shard, fsdp.fully_shard))
    assert_close(ours, torchs, rtol=1e-4, atol=1e-5)


def _edit_after_an_uneven_move():
    model, want = sharded(on_meta(Even) if dist.get_rank() else seeded(Even)), seeded(Even)
    if dist.get_rank():
        model.to_empty(device=here())
    else:
        model.double().float()  # Like a move to a device, this copies.
    model.load_state_dict(want.state_dict())
    with torch.no_grad():
        model.head.weight.mul_(0.5)
    backward(model)
    assert_close(model.head.weight.full_tensor(), want.head.weight * 0.5)


def test_weights_may_be_edited_after_only_some_ranks_have_moved_them(ranks):
    """An alias of any model's weights would make one rank sync at its move, so these must be unused."""
    with ranks.fresh(2) as run:
        run(_edit_after_an_uneven_move)
