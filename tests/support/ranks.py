"""Running a test's function on the ranks of a pool."""

import functools
import inspect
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
