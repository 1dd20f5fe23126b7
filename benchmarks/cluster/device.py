"""Builds and installs the device of `device.cpp`, which only records, and reads its record."""

import contextlib
import hashlib
import os
import subprocess
import sys
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401  It registers the fake process group.

from .timeline import PER_HOST, Cluster, Row

DEVICE = "model"


def build() -> Path:
    source, home = Path(__file__).with_name("device.cpp"), Path(torch.__file__).parent
    digest = hashlib.sha256(source.read_bytes() + f"{home}{torch.__version__}".encode())
    library = source.parents[2] / "build" / f"modelled-device-{digest.hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib"]
        flags += [f"-I{sys.prefix}/include"]  # where conda has some of torch's headers
        subprocess.run(["g++", source, *flags, "-ltorch_cpu", "-lc10", "-o", partial], check=True)
        partial.replace(library)
    return library


def install(cluster: Cluster) -> None:
    """A process can do this once. Afterwards torch's fake process group takes the device's tensors."""
    torch.ops.load_library(build())
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch._register_device_module(DEVICE, _device_module(total=int(cluster.gib / 0.9 * 2**30)))
    fake = dist.Backend._plugins["FAKE"].creator_fn
    dist.Backend.register_backend("fake", fake, extended_api=True, devices=["cpu", DEVICE])


def _device_module(total: int) -> types.ModuleType:
    module = types.ModuleType(DEVICE)
    vars(module).update(
        _initialized=True,
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: contextlib.nullcontext(),
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: None,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        Stream=lambda device=None, priority=0: torch.Stream(DEVICE),
        Event=lambda: torch.Event(DEVICE),
        stream=lambda stream: stream or contextlib.nullcontext(),
        current_stream=torch.accelerator.current_stream,
        synchronize=torch.accelerator.synchronize,
        memory_allocated=lambda device=None: torch.ops.model.live(),
        memory_reserved=lambda device=None: torch.ops.model.live(),
        max_memory_allocated=lambda device=None: torch.ops.model.peak(),
        empty_cache=lambda: None,
        reset_peak_memory_stats=lambda device=None: torch.ops.model.reset_peak(),
        mem_get_info=lambda device=None: (total - torch.ops.model.live(), total),
    )
    return module


def take_peak() -> int:
    """The most bytes of live tensors since the last call. No library's reset of its own peak affects it."""
    return torch.ops.model.take_step_peak()


def take_pinned_peak() -> int:
    """The same for pinned host memory, which is counted and takes none of this machine's."""
    return torch.ops.model.take_pinned_peak()


def take_rows() -> list[Row]:
    """All that was recorded since the last call. What came before it counts as done."""
    first, rows = torch.ops.model.take_rows()
    return [
        row._replace(after=row.after - first, kind=_route(row) if row.kind == "collective" else row.kind)
        for row in map(Row._make, rows)
    ]


def _route(row: Row) -> str:
    """Ranks 0 to 7 are this host's. Of a group that torch does not list, only the size is known."""
    try:
        ranks = dist.get_process_group_ranks(
            dist.distributed_c10d._resolve_process_group(row.name.split()[1])
        )
    except (RuntimeError, KeyError, ValueError, IndexError):
        ranks = range(PER_HOST if row.flops == PER_HOST else dist.get_world_size())
    return "link" if max(ranks) < PER_HOST else "network"
