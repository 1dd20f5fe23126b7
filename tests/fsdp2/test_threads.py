"""Ranks that are threads of one process, as torch's own tests and those built on them have."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.adapter import seeded, sharded
from support.models import batch, loss_of
from torch.testing import assert_close
from torch.testing._internal.distributed import multi_threaded_pg

import composable_fsdp
from composable_fsdp import ShardingError
from composable_fsdp._transport import links
from composable_fsdp.testing import whole

pytestmark = pytest.mark.cpu_only


def on_threads(work, size):
    def run(rank):
        dist.init_process_group("threaded", store=store, rank=rank, world_size=size)
        try:
            return work(rank)
        finally:
            dist.destroy_process_group()

    store = dist.HashStore()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    world = multi_threaded_pg._install_threaded_pg()
    if not hasattr(world, "comms"):  # torch 2.11 forgot it, and needs it to destroy a group
        world.comms = []
    try:
        with ThreadPoolExecutor(size) as threads:
            return list(threads.map(run, range(size)))
    finally:
        multi_threaded_pg._uninstall_threaded_pg()
        torch._C._distributed_c10d._set_thread_isolation_mode(False)


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(3):
        (sum(loss_of(model(x)) for x in batches) / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [whole(param) for param in model.parameters()]


def worlds_of_threads():
    beside = composable_fsdp.fully_shard(seeded())
    for size, shard in ((2, sharded), (3, composable_fsdp.fully_shard), (2, sharded)):
        plain, batches = seeded(), [batch() for _ in range(size)]
        jobs = [(shard, copy.deepcopy(plain), [x]) for x in batches]
        found = on_threads(lambda rank, jobs=jobs: train(jobs[rank][0](jobs[rank][1]), jobs[rank][2]), size)
        assert_close(found, [train(plain, batches)] * size)
    assert_close(train(beside, batches), train(seeded(), batches))


def a_failed_world_and_another():
    def failing(rank):
        if rank:
            raise KeyError("before it shards")
        with mock.patch.object(links, "Links", side_effect=KeyError("it has waited in vain")):
            composable_fsdp.fully_shard(seeded())

    with pytest.raises((KeyError, ShardingError), match="in vain"):
        on_threads(failing, 2)
    worlds_of_threads()


def test_they_train_as_one_process_and_leave_its_own_models_alone(ranks):
    with ranks.fresh(1) as run:
        run(a_failed_world_and_another, timeout=60)
