"""Which modules made the activations that are alive when they take the most memory."""

import contextlib
import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._torch.autograd import in_backward
from .._torch.tensors import Operator
from .meter import Meter, storage_id, tensors_of

_SOFTMAXES = frozenset({"_log_softmax.default", "_softmax.default", "logsumexp.default"})
_OWNER = "composable_fsdp.owner"


@dataclass(frozen=True, kw_only=True)
class Activations:
    """What one module's own code has made, in forward and backward. Its submodules are counted apart.

    Attributes:
        module: Its path, with `*` for a number, so that like layers count together. The root goes by its
            class. `"inputs"` and `"loss_fn"` stand for what is made outside the model.
        kind: The module's class.
        bytes: What its tensors take, at the moment when all activations take the most.
        shape: The shape of the largest of them.
        dtype: Its dtype.
    """

    module: str
    kind: str
    bytes: int
    shape: tuple[int, ...]
    dtype: str


class Owner(NamedTuple):
    path: str
    kind: str = ""


INPUTS, LOSS = Owner("inputs"), Owner("loss_fn")


class _Made(NamedTuple):
    owner: Owner
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Logits:
    """The input of a softmax that follows the last module with parameters, and all tensors like it."""

    owners: frozenset[Owner]
    """That module, and those whose code runs after it."""
    numel: int
    classes: int

    def include(self, made: _Made) -> bool:
        """A loss may leave out each sample's last token, so the logits can be a little larger."""
        size_fits = self.numel <= math.prod(made.shape) < 2 * self.numel
        return made.owner in self.owners and self.classes in made.shape and size_fits


class Census(Meter):
    """A meter that knows each tensor's maker. In backward that is the module whose forward made the node."""

    def __init__(self, uncounted: Logits | None) -> None:
        super().__init__()
        self.outside = INPUTS
        """The owner while no module runs."""
        self._uncounted = uncounted
        self._running: list[Owner] = []
        self._of_node = self._last_parent = LOSS
        self._tail: set[Owner] = set()
        self._softmax: tuple[int, int] | None = None
        self._alive: dict[int, tuple[_Made, int]] = {}
        self._bytes: Counter[_Made] = Counter()
        self._most, self._at_most = 0, dict[_Made, int]()

    # Who is running

    def watch(self, model: nn.Module, stack: contextlib.ExitStack) -> None:
        owners: dict[str, Owner] = {}
        for path, module in model.named_modules():
            kind = type(module).__name__
            owner = owners[path] = Owner(re.sub(r"(?<![^.])\d+(?![^.])", "*", path) or kind, kind)
            if isinstance(module, torch.jit.ScriptModule):
                continue  # It takes no hooks, and counts for its caller.
            enter = functools.partial(self._enter, owner, bool(list(module.parameters(recurse=False))))
            leave = functools.partial(self._leave, owners[path.rpartition(".")[0]])
            stack.enter_context(module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave, always_call=True))

    def _enter(self, owner: Owner, has_weights: bool, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.claim((*args, *kwargs.values()))
        self._running.append(owner)
        if has_weights and not in_backward():
            self._tail, self._softmax = set(), None

    def _leave(self, parent: Owner, module: nn.Module, args: Any, output: Any) -> None:
        self.claim(list(output.values()) if isinstance(output, Mapping) else output)
        self._running.pop()
        self._last_parent = parent

    def _owner(self) -> Owner:
        if self._running:
            return self._running[-1]
        if not in_backward():
            return self.outside
        # A recomputed module's forward is called without its hooks, so only its children tell of it.
        return self._last_parent if torch.is_grad_enabled() else self._of_node

    def claim(self, results: Any) -> None:
        """The nodes behind `results` that have no owner yet are the current owner's."""
        owner, nodes = self._owner(), list[Any](tensor.grad_fn for tensor in tensors_of(results))
        starts = functools.partial(self._node_starts, owner)
        while nodes:
            node = nodes.pop()
            if node is not None and _OWNER not in node.metadata and node.next_functions:
                node.metadata[_OWNER] = owner
                node.register_prehook(starts)
                nodes += (earlier for earlier, _ in node.next_functions)

    def _node_starts(self, owner: Owner, grads: Any) -> None:
        self._of_node = self._last_parent = owner

    # What is alive

    def notice(self, func: Operator, args: Any) -> None:
        """An operation is about to run."""
        if func.__name__ in _SOFTMAXES and args[0].ndim and not in_backward():
            dims = args[1] if isinstance(args[1], list | tuple) else [args[1]]
            found = args[0].numel(), args[0].shape[dims[-1] if dims else -1]
            self._softmax = max(self._softmax or found, found)

    def count(self, tensor: Tensor) -> None:
        made, before = _Made(self._owner(), tuple(tensor.shape), tensor.dtype), self.live
        if not in_backward():
            self._tail.add(made.owner)
        if self._uncounted and self._uncounted.include(made):
            return
        super().count(tensor)
        if size := self.live - before:
            self._alive[storage_id(tensor)] = made, size
            self._bytes[made] += size
            if self.live > self._most:
                self._most, self._at_most = self.live, dict(self._bytes)

    def forget(self, key: int) -> None:
        super().forget(key)
        if key in self._alive:
            made, size = self._alive.pop(key)
            self._bytes[made] -= size
            if not self._bytes[made]:
                del self._bytes[made]

    # The results

    def by_module(self) -> tuple[Activations, ...]:
        """The largest first."""
        groups: defaultdict[Owner, list[_Made]] = defaultdict(list)
        for made in self._at_most:
            groups[made.owner].append(made)
        found = []
        for (path, kind), group in groups.items():
            _, shape, dtype = max(group, key=lambda made: math.prod(made.shape) * made.dtype.itemsize)
            size, name = sum(self._at_most[made] for made in group), str(dtype).removeprefix("torch.")
            found.append(Activations(module=path, kind=kind, bytes=size, shape=shape, dtype=name))
        return tuple(sorted(found, key=lambda each: -each.bytes))

    def logits(self) -> Logits | None:
        return Logits(frozenset(self._tail), *self._softmax) if self._softmax else None

    def logits_bytes(self) -> int:
        logits = self.logits()
        return sum(size for made, size in self._at_most.items() if logits and logits.include(made))
