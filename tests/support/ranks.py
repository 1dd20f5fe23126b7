"""Running a test's function on the ranks of a pool."""

import contextlib
import dataclasses
import functools
import gc
import inspect
import os
import sys
import time
import types
import warnings
from unittest import mock

import torch
from torch.distributed.device_mesh import init_device_mesh

from composable_fsdp._runtime.setup import runtimes
from composable_fsdp._tensor import parameter
from composable_fsdp._transport import collectives, context
from composable_fsdp._transport.base import Transport, Tuning
from composable_fsdp.testing import RankPool

from . import device
from .matrix import GPU, ON_CPUS, SIMULATED


def prepare_rank():
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", ".* is on the CPU and will be trained there")
    warnings.filterwarnings("ignore", "invalid escape sequence")  # as Python first compiles a library
    warnings.filterwarnings("ignore", "Validating sparse tensor invariants")  # of an earlier test's tensors
    warnings.filterwarnings("ignore", "Sparse invariant checks are implicitly")  # as torch 2.11 unpickles one
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # by dcp.save itself, up to torch 2.10


def _prepare(transport, *more):
    gc.freeze()  # A collection would copy the pages of all that the fork server has imported.
    prepare_rank()
    if transport == SIMULATED:  # At its real size, a communicator's warm-up takes longer than most tests.
        collectives.Tuning = types.SimpleNamespace(of=lambda device_type: SHRUNK)
    if transport in (SIMULATED, GPU):
        (device.start_gpu_rank if transport == GPU else device.start_simulated_rank)()
    for step in more:
        step()


def make_pool(transport, size, *initializers):
    return RankPool(
        size,
        device_type="cuda" if transport == GPU else "cpu",
        initializer=functools.partial(_prepare, transport, *initializers),
    )


@functools.cache
def square_mesh(names=("replicate", "shard")):
    """Made once: each group has a thread that polls for as long as the rank lives."""
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=names)


_frozen = types.SimpleNamespace(modules=0, younger=[])


SHRUNK = Tuning(alone_bytes=40, message_bytes=200, bucket_bytes=1000, most_apart=4)
"""The tests' matrices then travel alone and unpacked, as a real model's do, and only the vectors together."""


def pooling_from(size):
    return mock.patch("composable_fsdp._transport.storage._SMALL_BYTES", size)


@contextlib.contextmanager
def shrunk_tuning(**changes):
    shrunk = dataclasses.replace(SHRUNK, **changes)
    tuning = property(lambda _: shrunk, lambda transport, value: vars(transport).update(tuning=value))
    with mock.patch.object(Transport, "tuning", tuning, create=True), pooling_from(2 * shrunk.alone_bytes):
        yield


@contextlib.contextmanager
def keeping_weights():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A tensor or an autograd graph still refers")
        yield


def _has_aliases():
    found = (runtime for world in runtimes._worlds.values() for runtime in world.runtimes.values())
    return any(runtime.residents.any_aliased() for runtime in found)


def _run(shrunk, function, *args):
    """Keeps the imported libraries from the garbage collector, which would spend most of a test on them."""
    was_frozen_again = _frozen.modules and not any(found is _frozen.younger for found in gc.get_objects())
    if was_frozen_again:
        gc.unfreeze()
    # An earlier test's model would lend this one its memory budget, or the sync points that aliases cost.
    if parameter._watchers is not None or _has_aliases():
        # A backward that raised stays in autograd's queue, and holds its weights, until the next one.
        torch.zeros((), device="cpu", requires_grad=True).backward()
        gc.collect()
    if was_frozen_again or len(sys.modules) > _frozen.modules + 50:
        gc.collect()
        gc.freeze()
        _frozen.modules, _frozen.younger = len(sys.modules), []
    with shrunk_tuning() if shrunk else contextlib.nullcontext():
        return device.checked(function, *args)


class Pools(dict):
    """By transport and world size. Each starts when it is first used. CPU transports share theirs."""

    def __init__(self):
        self._last_used = {}

    def of(self, transport, size):
        key = "collectives" if transport in ON_CPUS else transport, size
        if key not in self:
            self[key] = make_pool(*key)
        self._last_used[key] = None
        return self[key]

    def finish_test(self):
        """Stops large pools that have not been used for a while. gloo polls in each of their many groups."""
        now = time.monotonic()
        for key, pool in self.items():
            self._last_used[key] = self._last_used[key] or now
            if key[1] > 2 and now - self._last_used[key] > 15:
                pool.close()


@dataclasses.dataclass
class Ranks:
    pools: Pools
    transport: str
    tuning: str = "default"

    def __call__(self, function, *args, world=2, timeout=120, pool=None, env=()):
        env = {context.VARIABLE: self.transport if self.transport in ON_CPUS else "auto", **dict(env)}
        if os.environ.get("TEST_ON_CURRENT_DEVICE"):
            function, args = device.on_current_device, (function, *args)
        if pool is None or os.environ.get("TEST_ON_CURRENT_DEVICE"):  # It is read once, in any test.
            env = {"NCCL_LAUNCH_ORDER_IMPLICIT": "1", **env}
        pool = pool or self.pools.of(self.transport, world)
        return pool.run(_run, self.tuning == "shrunk", function, *args, env=env, timeout=timeout)

    @contextlib.contextmanager
    def fresh(self, world, *initializers):
        """Ranks of their own, for a test that kills them or needs them unused."""
        with make_pool(self.transport, world, *initializers) as pool:
            yield functools.partial(self, pool=pool)

    def __repr__(self):
        return self.transport


def on_ranks(function=None, *, world=2, fixture="ranks"):
    """Makes a test whose body runs on every rank, once per transport. Its arguments are sent along."""
    if function is None:
        return functools.partial(on_ranks, world=world, fixture=fixture)
    parameters = list(inspect.signature(function).parameters.values())

    def test(**arguments):
        run = arguments.pop(fixture)
        run(function, *(arguments[each.name] for each in parameters), world=world)

    test.pytestmark = getattr(function, "pytestmark", [])
    test.__name__ = function.__name__
    test.__signature__ = inspect.Signature(
        [inspect.Parameter(fixture, inspect.Parameter.POSITIONAL_OR_KEYWORD), *parameters]
    )
    return test


on_wire = functools.partial(on_ranks, fixture="wire")
on_accelerators = functools.partial(on_ranks, fixture="accelerated")
on_simulator = functools.partial(on_ranks, fixture="simulator")
