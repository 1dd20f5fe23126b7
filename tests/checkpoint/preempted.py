"""The rank of test_workers.py. One of its loaders is persistent, and older than the manager."""

import ctypes
import multiprocessing
import signal
import sys
import time

import torch

from composable_fsdp import CheckpointManager


def stuck_at_one(batch):
    """In C and with the GIL, where no handler that is written in Python would run."""
    while batch == [1]:
        ctypes.PyDLL(None).sleep(600)
    return batch


def main(method, library, folder):
    signal.alarm(150)  # in place of a hang
    kind = torch.utils.data.DataLoader
    if library == "torchdata":
        from torchdata.stateful_dataloader import StatefulDataLoader as kind

    def loader(**options):
        return kind(range(20), num_workers=1, multiprocessing_context=method, **options)

    multiprocessing.set_forkserver_preload(["composable_fsdp"])
    early = loader(persistent_workers=True)
    assert len(list(early)) == 20
    with CheckpointManager(folder, torch.nn.Linear(1, 1)) as manager:
        running = [iter(early), iter(loader())]
        assert [int(next(each)) for each in running] == [0, 0]
        others = set(multiprocessing.active_children())
        stuck = iter(loader(collate_fn=stuck_at_one, prefetch_factor=1))
        assert next(stuck) == [0]
        (stuck_worker,) = set(multiprocessing.active_children()) - others
        print("training", flush=True)
        input()
        assert manager.stop_requested()
        assert [list(map(int, each)) for each in running] == [[*range(1, 20)]] * 2
        assert len(list(early)) == 20
        manager.save(1)

        assert stuck_worker.is_alive()
        torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.1  # how long the loader waits for it
        del stuck
        while stuck_worker.is_alive() and not is_zombie(stuck_worker.pid):
            time.sleep(0.01)
    print("saved", manager.steps())


def is_zombie(pid):
    """An orphan may stay one in a container."""
    try:
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


if __name__ == "__main__":
    main(*sys.argv[1:])
