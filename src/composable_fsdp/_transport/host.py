"""Memory and pipes that the ranks of one host share. Linux only.

Both are anonymous, and peers open them through `/proc/PID/fd`. So only the same user can reach
them, the size of `/dev/shm` does not matter, and nothing is left behind however a rank dies.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import secrets
import select
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch

_CLOSE_ON_EXEC = 1
_MAPPED, _OF_A_FILE = 0xC0, 0x20
"""Bits in the last byte of a page's entry in `/proc/self/pagemap`. The first two: in memory, or swapped."""
_NOT_PRIVATE = bytes(bits for bits in range(256) if bits & _OF_A_FILE or not bits & _MAPPED)

Address = tuple[str, str]
"""A path under `/proc`, and what it must link to. On another host the path is something else."""


def host_identity() -> str:
    """Equal for ranks that count as one host. Containers with their own network do not."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()


def launched_here() -> int:
    """How many ranks the launcher has started on this host, or 0 if it does not say."""
    size = os.environ.get("LOCAL_WORLD_SIZE", "").strip()
    return int(size) if size.isdecimal() else 0


def address_of(fd: int) -> Address:
    path = f"/proc/{os.getpid()}/fd/{fd}"
    return path, os.readlink(path)


def _verified(address: Address) -> str:
    path, target = address
    if os.readlink(path) != target:
        raise OSError(f"{path} belongs to another process")
    return path


def create_segment(size: int) -> int:
    """A descriptor of `size` bytes of zeros, reserved now so that no later write can fail."""
    # Through the C library, because conda's Python is built without `os.memfd_create`.
    create = (
        getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None) if sys.platform == "linux" else None
    )
    if create is None:
        raise OSError("this system has no memfd_create")
    fd: int = create(f"composable-fsdp-{secrets.token_hex(8)}".encode(), _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    try:
        os.fchmod(fd, 0o600)
        os.posix_fallocate(fd, 0, size)
    except OSError:
        os.close(fd)
        raise
    return fd


def map_segment(address: Address, size: int, *, shared: bool) -> torch.UntypedStorage:
    """Map a segment. An unshared mapping sees all writes of others, and keeps its own to itself."""
    return cast(torch.UntypedStorage, torch.UntypedStorage.from_file(_verified(address), shared, size))


def page_faults() -> int:
    import resource  # Windows has none.

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


@functools.cache
def _page_table(pid: int) -> int | None:
    """None where a sandbox hides it. `pid` keeps a forked process from using its parent's."""
    with contextlib.suppress(OSError):
        return os.open("/proc/self/pagemap", os.O_RDONLY)
    return None


def written_pages(storage: torch.UntypedStorage) -> list[int]:
    """Those pages of an unshared mapping that this process wrote to. `storage` starts at a page."""
    if (table := _page_table(os.getpid())) is None:
        return []
    first, count = storage.data_ptr() // mmap.PAGESIZE, -(-storage.nbytes() // mmap.PAGESIZE)
    entries = os.pread(table, 8 * count, 8 * first)[7 if sys.byteorder == "little" else 0 :: 8]
    if not entries.translate(None, _NOT_PRIVATE):
        return []
    return [page for page, bits in enumerate(entries) if bits not in _NOT_PRIVATE]


def forget_writes(storage: torch.UntypedStorage) -> None:
    """Drop the pages of an unshared mapping that this process wrote to."""
    _advise(storage, mmap.MADV_DONTNEED)


def prefer_large_pages(storage: torch.UntypedStorage) -> None:
    """For new memory. Where the system has large pages, they are mapped sooner and read faster."""
    with contextlib.suppress(AttributeError, OSError):
        _advise(storage, mmap.MADV_HUGEPAGE)


def _advise(storage: torch.UntypedStorage, advice: int) -> None:
    start = storage.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
    length = storage.data_ptr() + storage.nbytes() - start
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice):
        raise OSError(ctypes.get_errno(), "madvise failed")


class Signals:
    """One pipe from each rank to each other. A rank sleeps in the kernel until all peers have signalled."""

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self._rank, self._timeout = rank, timeout
        self._inbox = {peer: os.pipe() for peer in range(size) if peer != rank}
        self._outbox: list[int] = []
        self._readers: list[tuple[int, select.poll]] = []

    def addresses(self) -> dict[str, Address]:
        return {str(peer): address_of(write) for peer, (_, write) in self._inbox.items()}

    def connect(self, addresses: Sequence[dict[str, Address]]) -> None:
        for peer in self._inbox:
            self._outbox.append(os.open(_verified(addresses[peer][str(self._rank)]), os.O_WRONLY))

    def listen(self) -> None:
        """Call once all peers have connected. Each is then its pipe's only writer, so its death shows."""
        for read, write in self._inbox.values():
            os.close(write)
            poll = select.poll()
            poll.register(read, select.POLLIN)
            self._readers.append((read, poll))
        self._inbox = {}

    def signal(self) -> None:
        for fd in self._outbox:
            os.write(fd, b"\0")

    def wait(self) -> None:
        deadline = time.monotonic() + self._timeout
        for fd, poll in self._readers:
            if not poll.poll(1000 * max(deadline - time.monotonic(), 0)):
                raise TimeoutError(f"timed out after {self._timeout:.0f} s")
            if not os.read(fd, 1):
                raise ConnectionError("a peer closed its pipe")

    def close(self) -> None:
        unused = [fd for pipe in self._inbox.values() for fd in pipe]
        for fd in [*unused, *self._outbox, *(fd for fd, _ in self._readers)]:
            with contextlib.suppress(OSError):
                os.close(fd)
        self._inbox, self._outbox, self._readers = {}, [], []
