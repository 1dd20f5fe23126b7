"""Records the `History` of each sharded result of an operation."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.tensors import Operator, fingerprint, name_of
from .._xla.devices import is_lazy
from .agreement import is_plain
from .elementwise import OVERWRITES
from .fallback import targets_of
from .history import History, digest_of
from .sharded import ShardedTensor
from .views import ShardedView, source_of

_COPIES = {"copy_", "_foreach_copy_", "_to_copy", "clone"}


def record_history(func: Operator, args: Any, kwargs: Any, result: Any) -> None:
    results = targets_of(func, args, kwargs) or (result if isinstance(result, list | tuple) else [result])
    name = name_of(func)
    read = args[1:] if name in OVERWRITES else args
    arguments = [*read, *kwargs.values()]
    if name.startswith("_fused_"):  # Each step count would cost a fingerprint.
        arguments = [args[0], args[1], *kwargs.values()]
    # A row's history must not depend on the other rows. Those of ignored parameters differ between ranks.
    columns = [v for v in arguments if name.startswith("_foreach_") and _is_list_of_numbers(v)]
    common = digest_of([func, *(v for v in arguments if not (columns and type(v) is list))])
    for row, tensor in enumerate(results):
        if not isinstance(tensor, ShardedTensor) or (source := source_of(tensor))._is_watched:
            continue
        operands = [v[row] if type(v) is list and len(v) > row else v for v in arguments]
        numbers = [] if name in _COPIES else [common, *(digest_of([column[row]]) for column in columns)]
        if isinstance(tensor, ShardedView):  # The other elements stay, and it matters which are written.
            where = digest_of([*tensor.shape, *tensor.stride(), tensor.storage_offset()])
            source._history = _derived(source, [source, *operands], [*numbers, where])
        else:
            source._history = _derived(source, operands, numbers)


def _is_list_of_numbers(value: object) -> bool:
    return type(value) is list and bool(value) and not isinstance(value[0], Tensor)


def _derived(result: ShardedTensor, operands: Sequence[Any], numbers: Sequence[int]) -> History:
    """The history of `result`. Without `numbers` it is a copy, and has the history of its source."""
    sources = [source_of(t)._history_of_copy() for t in operands if isinstance(t, ShardedTensor)]
    digests = [source.digest for source in sources]
    tallies = [source.tally for source in sources if source.tally is not None]
    if not is_lazy(result.device):
        tallies += [fingerprint(t) for t in operands if type(t) is Tensor and not t.ndim and is_plain(t)]
    return History(
        digest=hash((*digests, *numbers)) if numbers else sum(digests),
        tally=functools.reduce(torch.add, tallies) if tallies else None,
    )
