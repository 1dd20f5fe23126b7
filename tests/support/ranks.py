"""Running a test's function on the ranks of a pool."""

import functools
import gc
import inspect
import sys
import warnings
from dataclasses import dataclass

from torch.distributed.device_mesh import init_device_mesh

from composable_fsdp._transport import network

from .late import late_transport

TRANSPORTS = ["shared-memory", "collectives", "late"]


def prepare_rank():
    warnings.simplefilter("error")
    network.TRANSPORTS["late"] = late_transport


@functools.cache
def square_mesh(names=("replicate", "shard")):
    """Made once: each group has a thread that polls for as long as the rank lives."""
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


_frozen = [0, 0]


def _run(function, *args):
    """Keeps the imported libraries from the garbage collector, which would spend most of a test on them."""
    if len(sys.modules) > _frozen[0] + 50 or gc.get_freeze_count() > _frozen[1]:
        gc.unfreeze()
        gc.collect()
        gc.freeze()
        _frozen[:] = len(sys.modules), gc.get_freeze_count()
    return function(*args)


@dataclass
class Ranks:
    pools: dict
    transport: str

    def __call__(self, function, *args, world=2, timeout=120):
        env = {network.VARIABLE: self.transport}
        return self.pools[world].run(_run, function, *args, env=env, timeout=timeout)

    def __repr__(self):
        return self.transport


def on_ranks(function=None, *, world=2, fixture="ranks"):
    """Makes a test whose body runs on every rank, once per transport. Its arguments are sent along."""
    if function is None:
        return functools.partial(on_ranks, world=world, fixture=fixture)
    parameters = list(inspect.signature(function).parameters.values())

    def test(**arguments):
        run = arguments.pop(fixture)
        run(function, *(arguments[parameter.name] for parameter in parameters), world=world)

    test.__name__ = function.__name__
    test.__signature__ = inspect.Signature(
        [inspect.Parameter(fixture, inspect.Parameter.POSITIONAL_OR_KEYWORD), *parameters]
    )
    return test


on_wire = functools.partial(on_ranks, fixture="wire")
