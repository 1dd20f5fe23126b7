"""Waits for what another host has made on a shared file system.

Note [NFS remembers a missing path]: a client that has looked for a name in vain goes on saying that it is
missing, until its cached attributes of the parent folder expire. By default that takes up to 60 seconds
(`lookupcache` and `acdirmax` in nfs(5)). Every rank has looked, if only to resolve the path. To open the
parent fetches its attributes at once, except on a mount with `nocto`, where only waiting helps.
"""

import contextlib
import os
import time
from pathlib import Path

from .locations import Location, exists, is_dir

VISIBLE_SECONDS = 65.0
_LOCAL_KINDS = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


def _nearest_folder(path: Path) -> Path:
    return next(parent for parent in path.parents if is_dir(parent))


def exists_now(path: Location) -> bool:
    """As `exists`, but it does not take a cache's word that the path is missing."""
    opened = None
    while not exists(path):
        if not isinstance(path, Path) or (nearest := _nearest_folder(path)) == opened:
            return False
        with contextlib.suppress(PermissionError, FileNotFoundError):
            os.listdir(nearest)
        opened = nearest
    return True


def appears(path: Location) -> bool:
    """Whether it exists, or does by the time that any cache has expired. A store has no such cache."""
    deadline, pause = time.monotonic() + VISIBLE_SECONDS, 0.05
    while not exists_now(path):
        if not isinstance(path, Path) or time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 1.0)
    return True


def is_on_a_local_disk(path: Location) -> bool:
    """False where that is not known, as on systems other than Linux."""
    if not isinstance(path, Path):
        return False
    device = os.stat(_nearest_folder(path)).st_dev
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return False
    number = f"{os.major(device)}:{os.minor(device)}"
    kinds = (line.partition(" - ")[2].split()[0] for line in mounts if line.split()[2] == number)
    return next(kinds, None) in _LOCAL_KINDS
