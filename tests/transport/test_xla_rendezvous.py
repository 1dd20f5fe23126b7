"""How the threads of a torch_xla process find the job's store. torch_xla is stood in for."""

import concurrent.futures
import importlib
import sys
import threading
from unittest import mock

import torch.distributed as dist

XLA_MODULES = ["", ".core", ".core.xla_model", ".runtime", ".distributed", ".distributed.xla_backend"]


def test_the_threads_of_a_process_can_be_in_the_rendezvous_together(monkeypatch):
    """On a TPU of several hosts it runs a broadcast, which ends only once every device has come."""
    broadcast, store = threading.Barrier(2, timeout=20), dist.HashStore()

    def rendezvous(url):
        broadcast.wait()
        yield store, 0, 4

    monkeypatch.setattr(dist, "rendezvous", rendezvous)
    with mock.patch.dict(sys.modules, {f"torch_xla{name}": mock.MagicMock() for name in XLA_MODULES}):
        sys.modules.pop("composable_fsdp._xla.comm", None)
        xla_network = importlib.import_module("composable_fsdp._xla.comm")
        xla_network.xr.process_count.return_value = 2
        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            found = list(threads.map(lambda _: xla_network._shared_store(), range(2)))
        assert found == [store, store]
        assert xla_network._shared_store() is store
