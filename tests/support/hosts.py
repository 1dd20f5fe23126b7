"""Ranks that count as several hosts, and budgets that are spent to the byte."""

import contextlib
import functools
from unittest import mock

import torch.distributed as dist

from composable_fsdp._runtime.setup.runtimes import runtime_for
from composable_fsdp._transport.context import CommContext
from composable_fsdp._transport.traffic import Traffic

from .device import here


@functools.cache
def _transports_for(comm, size):
    return {}


@contextlib.contextmanager
def hosts_of(size):
    """As under a launcher with this `LOCAL_WORLD_SIZE`, which the ranks of a pool have read long ago."""
    comm = runtime_for(range(dist.get_world_size()), here(), dist.group.WORLD).comm
    hosts = {rank: rank // size for rank in comm.ranks}
    with mock.patch.multiple(comm, hosts=hosts, _transports=_transports_for(comm, size)):
        yield


@contextlib.contextmanager
def counting(transport):
    traffic = Traffic()
    traffic.watch(transport)
    try:
        yield traffic
    finally:
        traffic.stop()


class Gauge:
    """Shows the memory in use that a test sets."""

    level = 0

    def used(self):
        return self.level

    def peak(self):
        return 0

    def restart(self):
        pass

    def limit(self, memory):
        return int(min(memory, 2**40))


@contextlib.contextmanager
def needing_nothing():
    """A step measures no memory and counts as waiting for its messages, so all of `memory` is spent."""
    gauge = Gauge()
    with mock.patch.object(CommContext, "instruments", lambda *_: (gauge, None)):
        yield gauge
