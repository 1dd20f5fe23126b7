"""`dp_mesh_dims`, with DTensors on the whole mesh and with the annotations of `spmd_types`."""

import importlib.util

import pytest
import torch
import torch.distributed as dist
from support.adapter import by_columns, seeded
from support.models import WIDTH
from support.parallel import batch_of, grid
from support.ranks import on_ranks, on_wire
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.testing import assert_close

from composable_fsdp import ShardingError, fsdp2
from composable_fsdp.testing import whole

pytestmark = pytest.mark.skipif(not hasattr(fsdp, "DataParallelMeshDims"), reason="It needs a newer torch.")
CUT_BY_TP = {"0.weight": 0, "2.weight": 1}


def build():
    return seeded(lambda: nn.Sequential(nn.Linear(WIDTH, 8, False), nn.Tanh(), nn.Linear(8, 4, False)))


def placed(mesh, data, tp):
    return [tp if name == "tp" else data for name in mesh.mesh_dim_names]


def trained(shard, mesh, dims, **options):
    model = build()
    for name, dim in CUT_BY_TP.items():
        value = distribute_tensor(
            model.get_parameter(name).detach(), mesh, placed(mesh, Replicate(), Shard(dim))
        )
        model[int(name[0])].weight = nn.Parameter(value)
    for module in (model[0], model):
        shard(module, mesh=mesh, dp_mesh_dims=fsdp.DataParallelMeshDims(**dims), **options)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(2):
        x = distribute_tensor(batch_of(0, step, rows=8), mesh, placed(mesh, Shard(0), Replicate()))
        y = model(x).redistribute(placements=placed(mesh, Shard(0), Replicate()))
        y.to_local().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [(param.placements, param.device_mesh.mesh.tolist(), whole(param)) for param in model.parameters()]


def assert_as_fsdp2(sizes, dims, **options):
    mesh = grid(**sizes)
    ours, torchs = (trained(shard, mesh, dims, **options) for shard in (fsdp2.fully_shard, fsdp.fully_shard))
    assert [each[:2] for each in ours] == [each[:2] for each in torchs]
    assert_close([each[2] for each in ours], [each[2] for each in torchs])


@pytest.mark.parametrize("columns", [False, True])
@on_ranks
def test_dtensors_on_a_mesh_that_is_all_data_parallel(columns):
    assert_as_fsdp2({"dp": 2}, {"shard": "dp"}, shard_placement_fn=by_columns if columns else None)


@pytest.mark.transports("collectives")
@pytest.mark.parametrize(
    ("sizes", "dims"),
    [
        ({"dp": 2, "tp": 2}, {"shard": "dp"}),
        ({"dp": 2, "cp": 2}, {"shard": ("dp", "cp")}),
        ({"copies": 2, "dp": 2}, {"shard": "dp", "replicate": "copies"}),
    ],
    ids=["tp", "cp", "hybrid"],
)
@on_wire(world=4)
def test_dtensors_on_a_mesh_of_two_dimensions(sizes, dims):
    assert_as_fsdp2(sizes, dims)


@pytest.mark.transports("collectives")
@pytest.mark.skipif(not importlib.util.find_spec("spmd_types"), reason="It needs spmd_types.")
@on_wire(world=4)
def test_annotated_parameters_stay_plain_in_the_forward_and_train_as_one_process():
    import spmd_types as spmd

    mesh, plain, model = grid(dp=2, tp=2), build(), build()
    dp, tp, peer = mesh.get_group("dp"), mesh.get_group("tp"), mesh.get_local_rank("tp")
    # Both peers have the first layer, and each computes a part of its gradient.
    model[2].weight = nn.Parameter(model[2].weight.detach().chunk(2)[peer].clone())
    spmd.assert_type(model[0].weight, {dp: spmd.R, tp: spmd.R})
    spmd.assert_type(model[2].weight, {dp: spmd.R, tp: spmd.S(0)})
    for module in (model[2], model):
        fsdp2.fully_shard(module, mesh=mesh, dp_mesh_dims=fsdp.DataParallelMeshDims("dp"))
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (plain, model)]
    for step in range(2):
        y = model(batch_of(mesh.get_local_rank("dp"), step))
        assert type(y) is torch.Tensor
        y.square().sum().backward()
        sum(plain(batch_of(index, step)).square().sum() / 2 for index in range(2)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(*([whole(param) for param in each.parameters()] for each in (model, plain)))


@pytest.mark.transports("collectives")
@on_wire
def test_bad_dimensions_and_parameters_are_refused():
    mesh, cut = grid(dp=dist.get_world_size()), distribute_module(build(), grid(dp=2))
    cut[2].weight = nn.Parameter(cut[2].weight.detach().redistribute(placements=[Shard(0)]))
    for model, dims, message in (
        (build(), {"shard": "dp"}, "0.weight must be a DTensor on the whole mesh"),
        (cut, {"shard": "dp"}, "2.weight must be replicated along"),
        (cut, {"shard": "other"}, "must name different dimensions"),
        (cut, {"replicate": "dp"}, "no dimension to shard over"),
    ):
        with pytest.raises(ShardingError, match=message):
            fsdp2.fully_shard(model, mesh=mesh, dp_mesh_dims=fsdp.DataParallelMeshDims(**dims))
    dims = fsdp.DataParallelMeshDims("dp")
    private = fsdp._fully_shard
    result = private._fsdp_common.ShardPlacementResult(
        Shard(0), private._fsdp_init._get_mesh_info(mesh, dims)
    )
    with pytest.raises(ShardingError, match=r"FSDPMeshInfo.*dp_mesh_dims"):
        fsdp2.fully_shard(cut, mesh=mesh, dp_mesh_dims=dims, shard_placement_fn=lambda _: result)
    assert {type(param) for param in cut.parameters()} == {DTensor}
