"""The interface that the runtime sees, built on four primitives that each back end supplies."""

import contextlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from .._layout import Layout
from .offload import Copier
from .packing import Gradients, pack_gradients, unpack_weights
from .pool import Pool
from .storage import Shards, Spec, Whole, parts_of

T = TypeVar("T")
Wait = Callable[[], None]
"""Call it once. Afterwards the result may be read, and the input may be changed."""

MIB = 1 << 20


def done() -> None:
    """The `Wait` of work that is already finished."""


@dataclass
class Pending(Generic[T]):
    """Work in flight. `value` is valid after `wait`."""

    value: T
    waits: list[Wait]

    def wait(self) -> T:
        while self.waits:
            self.waits.pop(0)()
        return self.value


@dataclass
class Reduced:
    shards: list[Tensor]
    """This rank's flat shard of each slab's gradient."""
    buffers: list[Tensor]
    """The same memory, as few tensors as possible."""


@dataclass(frozen=True)
class Tuning:
    """The sizes at which a kind of device is efficient."""

    alone_bytes: float
    """A parameter whose part is this large travels alone, and is never packed."""
    message_bytes: int
    """Small neighbours travel together, up to this many whole bytes."""
    shard_size_multiple: int | None = None

    @staticmethod
    def of(device_type: str) -> "Tuning":
        return Tuning(MIB // 2, 4 * MIB) if device_type == "cpu" else Tuning(4 * MIB, 32 * MIB)


class Transport(ABC):
    """Moves tensors among one group of ranks. All of them make the same calls in the same order."""

    name: str
    lazy = False
    """Whether work is traced and compiled, not run as it is called."""
    takes_short_rows = False
    """Whether `_reduce_scatter` accepts a source that lacks its trailing padding."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.tuning = Tuning.of(device.type)
        self.copier = Copier(device)
        self.anchors: list[Tensor] = []
        """What a lazy gather must not be moved ahead of."""
        self.scratch = Pool(device)
        """Gathered weights and messages."""
        self.results = Pool(device, exact=True)
        """Gradient shards that become `.grad`."""

    # What a back end supplies. Tensors are flat and contiguous.

    @abstractmethod
    def _all_gather(self, out: Tensor, part: Tensor) -> Wait:
        """Fill `out` with all ranks' `part`. `part` may be this rank's own row of `out`."""

    @abstractmethod
    def _reduce_scatter(self, out: Tensor, source: Tensor, scale: float) -> Wait:
        """Fill `out` with `scale` times the sum of this rank's row of every `source`."""

    @abstractmethod
    def all_reduce(self, tensor: Tensor, scale: float = 1.0) -> Wait:
        """Replace `tensor` by `scale` times its sum over the ranks, with the same bits on each."""

    @abstractmethod
    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Replace `tensor` by that of the group's rank `source`."""

    # What the runtime calls

    def allocate(self, specs: Sequence[Spec]) -> list[Shards]:
        """Lasting storage for this rank's shards."""
        return [self.private_shards(spec) for spec in specs]

    def private_shards(self, spec: Spec) -> Shards:
        device = torch.device("cpu") if spec.offload else self.device
        flat = torch.zeros(spec.layout.shard_numel, dtype=spec.dtype, device=device, pin_memory=spec.pin)
        return Shards(spec, parts_of(flat, spec.layout, self.rank), flat)

    def gathers_in_background(self, spec: Spec) -> bool:
        """Whether it pays to start a gather early."""
        return True

    def fence(self) -> None:  # noqa: B027  a message needs none
        """Called before the first gather that may follow a write to the shards."""

    def gather(self, slabs: Sequence[Shards]) -> Pending[list[Whole]]:
        """Start gathering slabs. They must not be written to before the wait."""
        specs = [shards.spec for shards in slabs]
        flats = [self.scratch.take(spec.layout.whole_numel, spec.compute_dtype) for spec in specs]
        waits = [
            self._gather_message([slabs[i] for i in group], [flats[i] for i in group])
            for group in self._messages(specs, (spec.compute_dtype for spec in specs))
        ]
        return Pending([Whole(flat, spec.layout) for flat, spec in zip(flats, specs, strict=True)], waits)

    def reduce(
        self, specs: Sequence[Spec], gradients: Sequence[Gradients], scale: float, *, lasting: bool
    ) -> Pending[Reduced]:
        """Start summing whole gradients into shards. `lasting` says that they will become `.grad`."""
        pool = self.results if lasting else self.scratch
        shards: dict[int, Tensor] = {}
        buffers, waits = [], []
        for group in self._messages(specs, (spec.reduce_dtype for spec in specs)):
            sizes = [specs[i].layout.shard_numel for i in group]
            out = pool.take(sum(sizes), specs[group[0]].reduce_dtype)
            waits.append(
                self._reduce_message(out, [specs[i] for i in group], [gradients[i] for i in group], scale)
            )
            buffers.append(out)
            shards.update(zip(group, out.split_with_sizes(sizes), strict=True))
        return Pending(Reduced([shards[i] for i in range(len(specs))], buffers), waits)

    def stack(self, tensor: Tensor) -> Tensor:
        """All ranks' `tensor`, stacked, on the device it came from."""
        out = torch.empty(self.size * tensor.numel(), dtype=tensor.dtype, device=self.device)
        if tensor.numel():
            self._all_gather(out, tensor.to(self.device).contiguous().view(-1))()
        return out.view(self.size, *tensor.shape).to(tensor.device)

    def stack_now(self, tensor: Tensor) -> Tensor:
        """As `stack`, and carried out even if a rank never looks at the result, which may be on the host."""
        return self.stack(tensor)

    def split(self, shard: Tensor, layout: Layout) -> list[Tensor]:
        """Each parameter's part of this rank's flat shard."""
        return parts_of(shard, layout, self.rank)

    def release_memory(self) -> None:
        self.scratch.clear()
        self.results.clear()

    # Messages

    def _messages(self, specs: Sequence[Spec], dtypes: Iterable[torch.dtype]) -> list[list[int]]:
        """Large slabs that need no packing go alone; the others go together, by dtype."""
        groups: defaultdict[object, list[int]] = defaultdict(list)
        for index, (spec, dtype) in enumerate(zip(specs, dtypes, strict=True)):
            large = spec.layout.shard_numel * dtype.itemsize >= self.tuning.alone_bytes
            groups[index if large and spec.layout.in_rank_order else dtype].append(index)
        return list(groups.values())

    def _gather_message(self, slabs: Sequence[Shards], wholes: Sequence[Tensor]) -> Wait:
        layouts = [shards.spec.layout for shards in slabs]
        sizes = [layout.shard_numel for layout in layouts]
        width, first = sum(sizes), slabs[0]
        if not width:
            return done
        direct = len(slabs) == 1 and layouts[0].in_rank_order
        message = wholes[0] if direct else self.scratch.take(self.size * width, wholes[0].dtype)
        offload = any(shards.spec.offload for shards in slabs)
        with self.copier.aside() if offload else contextlib.nullcontext():
            if (
                len(slabs) == 1
                and first.flat is not None
                and first.flat.dtype == message.dtype
                and not offload
            ):
                part = first.flat
            else:
                part = message[self.rank * width : (self.rank + 1) * width]
                for target, shards in zip(part.split_with_sizes(sizes), slabs, strict=True):
                    assert shards.flat is not None
                    target.copy_(shards.flat, non_blocking=True)
            wait = self._all_gather(message, part)

        def finish() -> None:
            wait()
            if not direct:
                unpack_weights(message, layouts, wholes)

        return finish

    def _reduce_message(
        self, out: Tensor, specs: Sequence[Spec], gradients: Sequence[Gradients], scale: float
    ) -> Wait:
        if not out.numel():
            return done
        layouts = [spec.layout for spec in specs]
        if len(specs) == 1 and len(layouts[0].cuts) == 1 and layouts[0].in_rank_order:
            source = self._as_message(gradients[0][0], layouts[0].numel, out)
        else:
            source = self.scratch.take(self.size * out.numel(), out.dtype)
            pack_gradients(source, layouts, gradients)
        if out.dtype == torch.float16 and scale != 1:
            # The sum could overflow where the mean does not.
            source, scale = torch.mul(source, scale, out=self.scratch.take(source.numel(), out.dtype)), 1.0
        return self._reduce_scatter(out, source, scale)

    def _as_message(self, grad: Tensor | None, numel: int, out: Tensor) -> Tensor:
        """One parameter's gradient is in rank order already, so as a rule it is sent as it lies."""
        length = numel if self.takes_short_rows else self.size * out.numel()
        if grad is not None and grad.dtype == out.dtype and length == numel and grad.is_contiguous():
            return grad.resolve_conj().resolve_neg().view(-1)
        message = self.scratch.take(length, out.dtype)
        if grad is None:
            return message.zero_()
        message[:numel].view(grad.shape).copy_(grad)
        message[numel:].zero_()
        return message


def add_up(out: Tensor, terms: Sequence[Tensor], scale: float) -> None:
    """`out = scale * sum(terms)`, in their order. `out` may be one of the first two terms."""
    torch.add(terms[0], terms[1], out=out)
    for term in terms[2:]:
        out.add_(term)
    if scale != 1:
        out.mul_(scale)
