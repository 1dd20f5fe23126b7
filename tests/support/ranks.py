"""Running a test's function on the ranks of a pool."""

import warnings
from dataclasses import dataclass

from composable_fsdp._transport import network

from .late import late_transport

TRANSPORTS = ["shared-memory", "collectives", "late"]


def prepare_rank():
    warnings.simplefilter("error")
    network.TRANSPORTS["late"] = late_transport


@dataclass
class Ranks:
    pools: dict
    transport: str

    def __call__(self, function, *args, world=2, timeout=120):
        return self.pools[world].run(function, *args, env={network.VARIABLE: self.transport}, timeout=timeout)

    def __repr__(self):
        return self.transport
