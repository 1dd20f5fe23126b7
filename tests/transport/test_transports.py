"""What is particular to a transport: large messages, the choice among them, and the pool of buffers."""

import os
import stat
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.models import Stack, backward, batch, by_block, loss_of
from support.ranks import on_ranks, on_wire, prepare_rank

from composable_fsdp import MixedPrecision, ShardingError, fully_shard, replicate
from composable_fsdp._transport import host
from composable_fsdp._transport.storage import Pool
from composable_fsdp.testing import RankPool, Twins


def transport_of(model):
    return fully_shard.state(model)._handles[0].own[0].topologies[0].shards.name


@pytest.mark.slow
@pytest.mark.parametrize(
    "shard",
    [
        by_block(),
        by_block(flatten_parameters=True),
        by_block(mixed_precision=MixedPrecision(param_dtype=torch.float64)),
        replicate,
    ],
    ids=["rows", "flat", "cast", "replicate"],
)
@on_ranks(world=3)
def test_parameters_that_travel_alone_and_outgrow_the_staging_ring(shard):
    twins = Twins(lambda: Stack(1, width=1001, hidden=3301), shard)
    for _ in range(2):
        twins.run(lambda model, rank: loss_of(model(batch(1, 1001))).backward())
    twins.assert_same()


def without_shared_memory(reason):
    def on_one_rank(name, replacement):
        return mock.patch.object(host, name, replacement if dist.get_rank() else getattr(host, name))

    if reason == "hosts":
        with on_one_rank("host_identity", lambda: "elsewhere"):
            return transport_of(by_block()(Stack()))
    if reason == "later":
        assert transport_of(by_block()(Stack())) == "shared-memory"
    with on_one_rank("map_segment", mock.Mock(side_effect=OSError("no room"))):
        with mock.patch.dict(os.environ, COMPOSABLE_FSDP_TRANSPORT="shared-memory"):
            model = Stack()
            with pytest.raises(ShardingError, match=r"can't be honoured: no room"):
                by_block()(model)
            assert type(model.stem.weight) is torch.nn.Parameter
        with pytest.warns(UserWarning, match=r"not available \(no room\)"):
            by_block()(model)
        twins = Twins(Stack, by_block())  # a second warning would be an error
    twins.train(backward)
    return transport_of(twins.model)


@pytest.mark.parametrize("reason", ["hosts", "at once", "later"])
def test_collectives_step_in_where_memory_cannot_be_shared(reason):
    with RankPool(2, initializer=prepare_rank) as pool:
        assert (
            pool.run(without_shared_memory, reason, env={"COMPOSABLE_FSDP_TRANSPORT": "auto"})
            == ["collectives"] * 2
        )


def test_only_the_same_user_can_open_a_segment():
    fd = host.create_segment(64)
    try:
        assert stat.S_IMODE(os.fstat(fd).st_mode) == 0o600
    finally:
        os.close(fd)


def test_a_buffer_is_used_again_only_when_no_view_of_it_is_left():
    pool = Pool(torch.device("cpu"))
    view = pool.take(10**6, torch.float32)[5:]
    address = view.untyped_storage().data_ptr()
    other = pool.take(10**6, torch.float32)
    assert other.data_ptr() != address
    del view
    assert pool.take(2 * 10**6, torch.bfloat16).data_ptr() == address


@pytest.mark.cpu_only("It is about gloo's buffers.")
@on_wire
def test_a_message_that_a_rank_never_waits_for_does_not_block_later_ones():
    transport = fully_shard(Stack(1)).head.bias._sharding.topology.shards
    if dist.get_rank():
        dist.barrier()
        transport.start_stack(torch.ones(4)).wait()
    else:
        transport.start_stack(torch.ones(4))
        dist.barrier()
    assert transport.stack(torch.tensor([dist.get_rank()])).tolist() == [[0], [1]]
