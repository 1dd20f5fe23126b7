"""What a rank's connections cost as the world grows: sockets, messages, and the watchdog's polls."""

import contextlib
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import composable_fsdp
from composable_fsdp._transport.health import HealthFlags
from composable_fsdp._transport.links import Links

from .ranks import Ranks
from .report import Row

COLUMNS = {
    "ranks": ("ranks", "d"),
    "sockets": ("sockets a rank", "d"),
    "sends": ("sends a step", "d"),
    "poll_ms": ("CPU ms a poll", ".3f"),
    "store_keys": ("keys in the store", "d"),
}


def _sockets() -> int:
    count = 0
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            count += os.readlink(path).startswith("socket:")
    return count


def _train(port: int) -> Row:
    """As under torchrun, with `fully_shard` starting the default group."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    os.environ["COMPOSABLE_FSDP_TRANSPORT"] = "collectives"
    before, sends, exchange = _sockets(), [], Links.exchange

    def counted(links: Links, outbox: list, *rest: object) -> object:
        sends.extend(peer for peer, tensor in outbox if tensor.numel())
        return exchange(links, outbox, *rest)

    Links.exchange = counted
    model = composable_fsdp.fully_shard(nn.Linear(4, 4096))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(5):
        sends.clear()
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"sockets": _sockets() - before, "sends": len(sends)}


class _Store:
    """Lives in a process of its own, as torchrun's does."""

    def __init__(self) -> None:
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True)

    def port(self) -> int:
        return self._store.port


def _poll(port: int, world: int) -> Row:
    """One rank's poll, after every rank has waited and gone on again a few times."""
    store, ranks = dist.TCPStore("127.0.0.1", port), range(world)
    before = store.num_keys()
    for rank in ranks:
        board = HealthFlags(store, rank, ranks)
        for _ in range(3):
            board.show("waiting", note="gathering")
            board.show("waiting", False)
    start = time.thread_time()
    for _ in range(1000):  # so that the seconds are one poll's milliseconds
        board.counts()
    return {"poll_ms": time.thread_time() - start, "store_keys": store.num_keys() - before}


def measure(world: int, *, real: bool) -> Row:
    """With `real`, that many processes train. Otherwise only the poll is measured."""
    row: Row = {"ranks": world}
    with Ranks(1, backend="none") as server, Ranks(1, backend="none") as client:
        server.call(_Store)
        (port,) = server.call("port")
        row |= client.call(_poll, port, world)[0]
        if real:
            with Ranks(world, backend="none") as ranks:
                found = ranks.call(_train, port)
            row |= {key: max(each[key] for each in found) for key in found[0]}
    return row
