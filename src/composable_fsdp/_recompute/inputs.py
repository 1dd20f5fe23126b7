"""`checkpoint_module(offload=True)`: a recomputed module's inputs wait for their backward on the host.

There is one rule: an input moves once the program has dropped it. Each call of such a module looks for those.
So what many modules share stays, as does all else that a copy would not free, and nothing can write to an
input that has left. The whole storage moves, so views come back with their strides, offsets and overlaps.

```text
             forward            backward
compute      | A | B | C |      | C | B | A |
to the host      A   B
back                            B   A
```
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._runtime.step.saved import push_hooks, unpack
from .._torch.autograd import (
    passing_on,
    pop_saved_tensor_hooks,
    push_saved_tensor_hooks,
    saved_tensor_hooks,
    version_of,
)
from .._torch.dtensor import is_dtensor, local_of, wrapper_like
from .._torch.modules import untraced
from .._torch.tensors import Unobserved, is_dense, storage_holders
from .._transport.streams import streams_of
from .._tree import leaves
from .host_copy import HostCopy


class Terms(NamedTuple):
    """What a budget has to say about one call's inputs."""

    have_room: Callable[[], bool] = lambda: False
    on_move: Callable[[int], None] = lambda size: None


class Copy(Protocol):
    """A `HostCopy`, or the planner's model of one."""

    storage: torch.UntypedStorage | None
    size: int

    def start_download(self) -> None: ...
    def leave_device(self) -> None: ...
    def start_upload(self) -> None: ...
    def wait(self) -> torch.UntypedStorage: ...


class _Stash:
    """One storage, however many calls were given views of it. It lives as long as their graphs do."""

    def __init__(self, copy: Copy, terms: Terms) -> None:
        self.copy, self._terms = copy, terms
        self.users = weakref.WeakSet["_SavedInput"]()
        self._uses_left = 0

    def may_move(self) -> bool:
        assert self.copy.storage is not None
        return storage_holders(self.copy.storage) == len(self.users) and not self._terms.have_room()

    def start_moving(self) -> None:
        self.copy.start_download()
        self._terms.on_move(self.copy.size)
        for user in self.users:
            user.let_go()

    def fetch(self) -> None:
        if self.copy.storage is None:
            self.copy.start_upload()
            self._uses_left = len(self.users)

    def take(self) -> torch.UntypedStorage:
        """Once each user has had it, only the host's copy remains, for a graph that is retained."""
        storage = self.copy.wait()
        self._uses_left -= 1
        if self._uses_left == 0:
            self.copy.leave_device()
        return storage


class _SavedInput:
    """What autograd keeps in place of an input. Calling it gives the input."""

    def __init__(self, tensor: Tensor, stash: _Stash, call: "Offloading") -> None:
        local = local_of(tensor) if is_dtensor(tensor) else tensor
        self._alias: Tensor | None = tensor.detach()
        self._writes, self._is_modified = version_of(tensor), False
        self._wrap = None if local is tensor else wrapper_like(tensor)
        self._dtype, self._geometry = local.dtype, (local.storage_offset(), local.shape, local.stride())
        self._stash, self._call = stash, call
        stash.users.add(self)

    def let_go(self) -> None:
        assert self._alias is not None
        self._is_modified, self._alias = version_of(self._alias) != self._writes, None

    @untraced
    def __call__(self) -> Tensor:
        if self._is_modified or (self._alias is not None and version_of(self._alias) != self._writes):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: an input of {self._call.name}, [{self._dtype} {list(self._geometry[1])}], "
                "was changed between the start of that forward and its backward."
            )
        if self._alias is not None:
            self._call.fetch_ahead()
            return self._alias
        self._stash.fetch()
        storage = self._stash.take()
        self._call.fetch_ahead()
        with Unobserved():
            local = torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._geometry)
        return self._wrap(local) if self._wrap else local


class _Forwards(threading.local):
    """What one thread's forwards have left. It holds nothing alive."""

    def __init__(self) -> None:
        self.on_device = weakref.WeakValueDictionary[int, _Stash]()
        """The stashes that have never moved, by the `id` of their storage."""
        self.last_call: Callable[[], Offloading | None] = lambda: None
        self.copy_on_meta: Callable[[Tensor], Copy] | None = None


_forwards = _Forwards()


@contextlib.contextmanager
def offloading_on_meta(make_copy: Callable[[Tensor], Copy]) -> Iterator[None]:
    """For the planner: in this block the meta device counts as an accelerator."""
    _forwards.copy_on_meta = make_copy
    try:
        yield
    finally:
        _forwards.copy_on_meta = None


class Offloading:
    """The context of one call. It is the hook through which `checkpoint`, or a compiled graph, saves."""

    def __init__(self, name: str, inputs: Any, terms: Terms) -> None:
        self.name, self._terms = name, terms
        plain = map(_movable, leaves(inputs))
        self._inputs = {id(tensor.untyped_storage()) for tensor in plain if tensor is not None}
        self._stashes: list[weakref.ref[_Stash]] = []
        self._leaving: list[_Stash] = []
        self._previous = _forwards.last_call

    @untraced
    def __enter__(self) -> None:
        for key, stash in list(_forwards.on_device.items()):
            if stash.may_move():
                stash.start_moving()
                del _forwards.on_device[key]
                self._leaving.append(stash)
        self.outer = saved_tensor_hooks()
        push_saved_tensor_hooks(passing_on(self, self.outer), unpack)
        self._has_pushed_twice = push_hooks()  # Weights are gathered again, as always.

    @untraced
    def __exit__(self, *error: object) -> None:
        if self._has_pushed_twice:
            pop_saved_tensor_hooks()
        pop_saved_tensor_hooks()
        # The copies have had this module's forward to run beside.
        while self._leaving:
            self._leaving.pop().copy.leave_device()
        if any(ref() for ref in self._stashes):
            _forwards.last_call = weakref.ref(self)

    @untraced
    def __call__(self, tensor: Tensor) -> Any:
        """Gives what `unpack` takes."""
        plain = _movable(tensor)
        if plain is not None and (key := id(plain.untyped_storage())) in self._inputs:
            if (stash := _forwards.on_device.get(key)) is None:
                copy = (_forwards.copy_on_meta or HostCopy)(plain)
                stash = _forwards.on_device[key] = _Stash(copy, self._terms)
            self._stashes.append(weakref.ref(stash))
            return _SavedInput(tensor, stash, self)
        if self.outer:
            return functools.partial(self.outer[1], self.outer[0](tensor))
        return tensor.detach(), version_of(tensor)

    def fetch_ahead(self) -> None:
        """This call's backward starts, so that of the call before it is likely to be the next."""
        if previous := self._previous():
            for ref in previous._stashes:
                if stash := ref():
                    stash.fetch()


def _movable(value: object) -> Tensor | None:
    """The value, or a DTensor's local tensor, if that is a plain tensor on an accelerator."""
    tensor = local_of(value) if is_dtensor(value) else value
    if type(tensor) is not Tensor or not is_dense(tensor) or tensor.is_conj() or tensor.is_neg():
        return None
    is_on_device = tensor.is_meta if _forwards.copy_on_meta else streams_of(tensor.device).asynchronous
    return tensor if is_on_device and tensor.numel() else None
