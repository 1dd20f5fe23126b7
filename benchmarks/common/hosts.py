"""Two hosts on one machine: network namespaces with one link between them, and no route to anywhere else."""

import contextlib
import ctypes
import os
import secrets
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

LINK = "wire"
_CLONE_NEWNET = 0x40000000


class NoHostsError(Exception):
    pass


def _run(*command: str) -> None:
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = str(getattr(error, "stderr", error)).strip()
        raise NoHostsError(f"`{' '.join(command)}` failed: {cause}. This needs root and iproute2.") from None


@dataclass(frozen=True)
class Hosts:
    names: tuple[str, ...]

    def enter(self, rank: int) -> None:
        """Move this process: the first half of the ranks to one host, and the rest to the other."""
        name = self.names[2 * rank // int(os.environ["WORLD_SIZE"])]
        with open(f"/var/run/netns/{name}") as file:
            if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"can't enter the network namespace {name}")
        os.environ["GLOO_SOCKET_IFNAME"] = LINK

    def limit(self, mbit: int) -> None:
        """The link's rate in each direction. Its latency stays that of one machine."""
        for name in self.names:
            bucket = ["tbf", "rate", f"{mbit}mbit", "burst", "256kb", "latency", "200ms"]
            _run("tc", "-n", name, "qdisc", "replace", "dev", LINK, "root", *bucket)


def bytes_sent() -> tuple[int, int]:
    """By the calling process's host, as the kernel counts them: over the link, and to itself."""
    lines = (line.split(":") for line in Path("/proc/self/net/dev").read_text().splitlines()[2:])
    sent = {name.strip(): int(counters.split()[8]) for name, counters in lines}
    return sent[LINK], sent["lo"]


@contextlib.contextmanager
def two_hosts() -> Iterator[Hosts]:
    first, second = names = tuple(f"fsdp-bench-{secrets.token_hex(4)}" for _ in range(2))
    with contextlib.ExitStack() as cleanup:
        for name in names:
            _run("ip", "netns", "add", name)
            cleanup.callback(_run, "ip", "netns", "delete", name)
        peer = ["peer", "name", LINK, "netns", second]
        _run("ip", "-n", first, "link", "add", "name", LINK, "type", "veth", *peer)
        for number, name in enumerate(names, 1):
            _run("ip", "-n", name, "address", "add", f"192.0.2.{number}/30", "dev", LINK)
            for device in ("lo", LINK):
                _run("ip", "-n", name, "link", "set", "dev", device, "up")
        yield Hosts(names)
