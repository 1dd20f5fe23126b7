"""The parameters that one unit stores."""

import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Iterator

from torch import Tensor, UntypedStorage

from ..._torch.autograd import Node, version_of
from ..buckets.bucket import Accumulators
from .param import ManagedParam


def _dtype_and_shape(tensor: Tensor) -> object:
    return tensor.dtype, tensor.shape


class OwnedParams:
    """Keeps a unit's parameters alive, with the autograd nodes that catch their gradients.

    They are current until one is cast, moved or reshaped. Then they are stale until the unit is set up again.
    """

    def __init__(self, *, lazy: bool) -> None:
        """A `lazy` tensor has no address to tell a change by."""
        self.stale = False
        self.are_loose = False
        """Whether each has memory of its own, and no place in a transport's, because some wait for values."""
        self._entries: dict[ManagedParam, tuple[Tensor, Node | None]] = {}
        self._accumulators: list[Accumulators] = []
        self._lazy = lazy
        self._address_of: Callable[[Tensor], object] = _dtype_and_shape if lazy else Tensor.data_ptr
        self._addresses: list[object] = []
        self._storages: list[weakref.ref[UntypedStorage]] = []
        """Never read. A weak reference calls its callback only while it is itself alive."""
        self._versions: list[int] = []

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Tensor]:
        return map(operator.itemgetter(0), self._entries.values())

    def items(self) -> list[tuple[ManagedParam, Tensor]]:
        return [(managed, param) for managed, (param, _) in self._entries.items()]

    def add(self, managed: ManagedParam, param: Tensor) -> None:
        self._entries[managed] = param, managed.catch_gradients()

    def start_over(self, keep: Collection[int]) -> None:
        """The unit is being set up. Keep only the parameters with these identities."""
        self._entries = {managed: entry for managed, entry in self._entries.items() if id(entry[0]) in keep}
        self._accumulators, self.stale = [], False

    def hold_accumulators(self, members: list[ManagedParam]) -> Accumulators:
        """The nodes of one bucket's parameters, which last until any parameter changes."""
        self._accumulators.append(Accumulators(self._entries[managed][1] for managed in members))
        return self._accumulators[-1]

    def renew(self, managed: ManagedParam) -> None:
        # A node remembers its parameter's shape, and gives way to a new one only when nothing holds it.
        param, self._accumulators, self.stale = self._entries[managed][0], [], True
        self._entries[managed] = param, None
        self.add(managed, param)

    # A plain parameter, as `replicate` leaves it, does not report a cast or a move. Its address shows one.

    def note_addresses(self) -> None:
        addresses = self._addresses = list(map(self._address_of, self))
        # Freed memory may be used again. Only until then does an equal address mean no change.
        storages = [] if self._lazy else [param.untyped_storage() for param in self]
        self._storages = [weakref.ref(storage, lambda _: addresses.clear()) for storage in storages]

    def forget_addresses(self) -> None:
        self._storages, self._addresses = [], []

    def have_moved(self) -> bool:
        return list(map(self._address_of, self)) != self._addresses

    def note_versions(self) -> None:
        self._versions = list(map(version_of, self))

    def take_written(self) -> set[int]:
        """The keys of the parameters to which torch has counted a write since the last look."""
        before = self._versions
        self.note_versions()
        if before == self._versions:
            return set()
        pairs = itertools.zip_longest(self._entries, before[: len(self)], self._versions)
        return {managed.key for managed, old, new in pairs if old != new}

    def has_changed(self, managed: ManagedParam) -> bool:
        (param, node), bucket = self._entries[managed], managed.bucket
        reshaped = bucket is not None and param.shape != bucket.spec.layout.cuts[managed.index].shape
        return managed.catch_gradients() is not node or reshaped
