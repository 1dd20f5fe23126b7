"""A rank's sockets, and its work in the steady state, grow no faster than the logarithm of the world."""

import contextlib
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.models import Stack, backward, by_block
from support.spy import runtime_of

from composable_fsdp import RankMismatchError, clip_grad_norm_, replicate
from composable_fsdp._transport import links
from composable_fsdp._transport.health import HealthFlags
from composable_fsdp.testing import RankError, Twins

pytestmark = pytest.mark.cpu_only("NCCL chooses its own connections.")


def sockets():
    count = 0
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            count += os.readlink(path).startswith("socket:")
    return count


def relay_from_three_ranks():
    links.MOST_DIRECT = 2


def train_in_each_way():
    before = sockets()
    for shard in (by_block(), by_block(flatten_parameters=True, sync_module_states=True), replicate):
        twins = Twins(lambda: Stack(1), shard)
        twins.train(backward, steps=4)
        want = torch.nn.utils.clip_grad_norm_(twins.reference.parameters(), 0.1)
        torch.testing.assert_close(clip_grad_norm_(twins.model, 0.1), want)
    said = runtime_of(twins.model).exchange("talking", "x" * 100 * twins.rank)
    assert said == ["x" * 100 * rank for rank in range(twins.world_size)]
    return sockets() - before


@pytest.mark.slow
@pytest.mark.parametrize("world", [3, 6])
def test_rows_that_are_passed_on_arrive(wire, world):
    with wire.fresh(world, relay_from_three_ranks) as run:
        run(train_in_each_way)


@pytest.mark.slow
def test_a_rank_of_twelve_is_linked_to_six(wire):
    """The side channel and the transport each have these links, and a socket that listens."""
    with wire.fresh(12) as run:
        assert run(train_in_each_way) == [2 * (6 + 1)] * 12


def a_stranger_dies(folder):
    model = by_block()(Stack(1))
    with pytest.raises(RankMismatchError, match="lost its connection to rank 3 while"):
        for step in range(6):
            if step == 4 and dist.get_rank() == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            backward(model)
    (folder / str(dist.get_rank())).touch()


@pytest.mark.slow
def test_ranks_that_have_no_link_to_a_dead_one_name_it_too(wire, tmp_path, monkeypatch):
    monkeypatch.setattr("composable_fsdp.testing._pool._GRACE_SECONDS", 60)
    with wire.fresh(6, relay_from_three_ranks) as run, pytest.raises(RankError) as caught:
        run(a_stranger_dies, tmp_path)
    assert caught.value.failures == {3: "The process died."} and len(list(tmp_path.iterdir())) == 5


def test_the_board_names_ranks_and_does_not_grow():
    store, ranks = dist.HashStore(), range(5, 4101)
    boards = {rank: HealthFlags(store, rank, ranks) for rank in (5, 66, 67, 4100)}
    for _ in range(50):
        for board in boards.values():
            board.show("waiting", note="gathering")
            board.show("waiting", False)
    for rank in (66, 4100):
        boards[rank].show("waiting", note="reducing")
    assert boards[5].counts() == {"waiting": 2, "present": 0, "left": 0, "away": 0}
    assert (boards[67].ranks_with("waiting"), boards[67].note_of("waiting")) == ({66, 4100}, "reducing")
    assert store.num_keys() < 80 and len(store.get("waiting/note")) == len("reducing")
