"""A simulated accelerator, the device "sim", which finds on a CPU the faults that a GPU would have.

It has eight devices with streams, events and a generator each, pinned memory, the rules of a caching
allocator, and collectives that behave as NCCL's. It reports each access that no wait has ordered. It shows
order and counts, never speed, and it is not CUDA.

Call `install()` in a process before its first backward. It compiles the device with g++, once.
"""

import contextlib
import hashlib
import os
import subprocess
import sys
import types
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

DEVICE, BACKEND, COUNT = "sim", "simnccl", 8
MEMORY = 1 << 33
"""What a device says it has. Only `capacity` enforces a limit."""
_HERE = Path(__file__).parent


def build():
    home, sources = Path(torch.__file__).parent, sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cpp")])
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + f"{home}{torch.__version__}".encode())
    library = _HERE.parents[2] / "build" / f"accelerator-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib"]
        flags += [f"-I{sys.prefix}/include"]  # where conda has some of torch's headers
        subprocess.run(
            ["g++", _HERE / "device.cpp", *flags, "-ltorch_cpu", "-lc10", "-o", partial], check=True
        )
        partial.replace(library)
    return library


def install():
    torch.ops.load_library(build())
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch._register_device_module(DEVICE, _device_module())
    dist.Backend.register_backend(BACKEND, _backend, devices=[DEVICE])
    dist.Backend.default_device_backend_map[DEVICE] = BACKEND
    dist.ProcessGroup.abort = lambda group: torch.ops.sim.abort(group.group_name)
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        torch.library.impl("aten::_thnn_fused_lstm_cell", key, _lstm_cell)


def _backend(store, rank, size, timeout):
    """With one worker, gloo runs collectives in order, as NCCL does. With two, coalesced gathers crash it."""
    gloo, interface = dist.ProcessGroupGloo, os.environ.get("GLOO_SOCKET_IFNAME", "lo")
    options = gloo._Options()
    options._threads, options._timeout = 1, timeout
    options._devices = [gloo.create_device(interface=interface)]
    return gloo(store, rank, size, options)


def hazards():
    """The unordered accesses since the last call."""
    return torch.ops.sim.take_hazards()


def host_syncs():
    """How often the host has waited for the device since the last call."""
    return torch.ops.sim.take_syncs()


def devices_used():
    """The indices of the devices that have allocated or computed since the last call."""
    return torch.ops.sim.take_devices_used()


@contextlib.contextmanager
def capacity(device, size):
    """In this block an allocation fails if the device's tensors would then take more than `size` bytes."""
    torch.ops.sim.set_capacity(_index(device), size)
    try:
        yield
    finally:
        torch.ops.sim.set_capacity(_index(device), 2**63 - 1)


def allocations(device):
    """How many the device has been asked for."""
    return torch.ops.sim.allocations(_index(device))


@contextlib.contextmanager
def failing_allocation(device, number):
    """The block's allocation of this number, counted from 0, runs out of memory."""
    torch.ops.sim.fail_allocation(_index(device), allocations(device) + number)
    try:
        yield
    finally:
        torch.ops.sim.fail_allocation(_index(device), -1)


@dataclass(frozen=True)
class Work:
    """A kernel, a collective, or a `copy`, `upload` or `download`."""

    name: str
    stream: int
    clock: list

    def follows(self, other):
        """Whether this can start only once `other` has ended."""
        return other.stream < len(self.clock) and self.clock[other.stream] >= other.clock[other.stream]

    def overlaps(self, other):
        return not self.follows(other) and not other.follows(self)


@dataclass
class Trace:
    work: list = field(default_factory=list)
    launches: list = field(default_factory=list)
    """For each collective: its operator's name, its group's name, and the bytes that it writes."""

    def named(self, text):
        return [work for work in self.work if text in work.name]

    def groups(self, text=""):
        return {group for name, group, _ in self.launches if text in name}


@contextlib.contextmanager
def trace():
    """What the device is given to do in this block. The result is filled in at its end."""
    found = Trace()
    torch.ops.sim.set_tracing(True)
    try:
        yield found
    finally:
        torch.ops.sim.set_tracing(False)
        found.work = [Work(*row) for row in torch.ops.sim.take_trace()]
        found.launches = torch.ops.sim.take_launches()


def _index(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return torch.accelerator.current_device_index() if index is None else index


def _generator(device=None):
    return torch.ops.sim.generator(_index(device))


def _device_module():
    """What `torch.cuda` is to CUDA."""
    module = types.ModuleType(DEVICE)
    vars(module).update(
        _initialized=True,
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: COUNT,
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        device=lambda device: torch.accelerator.device_index(_index(device)),
        manual_seed_all=lambda seed: [_generator(index).manual_seed(seed) for index in range(COUNT)],
        get_rng_state=lambda device=None: _generator(device).get_state(),
        set_rng_state=lambda state, device=None: _generator(device).set_state(state),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        Stream=lambda device=None, priority=0: torch.Stream(f"{DEVICE}:{_index(device)}"),
        Event=lambda: torch.Event(DEVICE),
        stream=lambda stream: stream,
        current_stream=torch.accelerator.current_stream,
        synchronize=torch.accelerator.synchronize,
        memory_allocated=lambda device=None: torch.ops.sim.live_bytes(_index(device)),
        memory_reserved=lambda device=None: torch.ops.sim.live_bytes(_index(device)),
        mem_get_info=lambda device=None: (MEMORY - torch.ops.sim.live_bytes(_index(device)), MEMORY),
        max_memory_allocated=lambda device=None: torch.ops.sim.peak_bytes(_index(device)),
        max_memory_reserved=lambda device=None: torch.ops.sim.peak_bytes(_index(device)),
        empty_cache=lambda: None,
        reset_peak_memory_stats=lambda device=None: torch.ops.sim.reset_peak(_index(device)),
    )
    return module


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    """torch expects this of every accelerator, and has none for the CPU."""
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates
