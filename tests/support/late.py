"""A transport that finds on a CPU the races that a GPU would have. It makes the calls that NCCL gets."""

import torch

from composable_fsdp._transport.collectives import CollectivesTransport, as_bytes
from composable_fsdp._transport.pool import Pool

_NAN_BYTE = 0xFF


class PoisonedPool(Pool):
    """Whatever an earlier user left in a buffer is NaN for the next."""

    def take(self, numel, dtype):
        buffer = super().take(numel, dtype)
        if numel:
            as_bytes(buffer).fill_(_NAN_BYTE)
        return buffer


class LateTransport(CollectivesTransport):
    """A result is NaN until it is waited for, and an input must not change before then."""

    name = "late"

    def __init__(self, *args):
        super().__init__(*args)
        self.scratch, self.results = PoisonedPool(self.device), PoisonedPool(self.device, exact=True)

    def _all_gather(self, out, part):
        return self._late(super()._all_gather, out, part)

    def _reduce_scatter(self, out, source, scale):
        start = super()._reduce_scatter
        return self._late(lambda result, sent: start(result, sent, scale), out, source)

    def all_reduce(self, tensor, scale=1.0):
        start = super().all_reduce
        return self._late(lambda result, sent: start(result.copy_(sent), scale), tensor, tensor)

    def _late(self, start, out, source):
        result = torch.empty_like(out)
        wait = start(result, source.clone())
        as_bytes(out).fill_(_NAN_BYTE)
        before = as_bytes(source).clone()

        def finish():
            wait()
            assert torch.equal(as_bytes(source), before), "a buffer was changed while it was being sent"
            out.copy_(result)

        return finish


def late_transport(network, group, device):
    return LateTransport(*network.process_groups(group), device, network.watch)
