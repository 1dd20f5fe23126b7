"""Records what an operation has made of each sharded result.

One digest stands for the operation, its arguments and its sharded operands. For a weight or a gradient the
ranks compare it at the next sync point. Any other tensor keeps it as its `History`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch.tensors import Operator, fingerprint, name_of, tensors_in
from .._xla.devices import is_lazy
from .agreement import is_plain
from .elementwise import OVERWRITES
from .fallback import targets_of
from .history import History, digest_of
from .sharded import ShardedTensor
from .views import ShardedView, source_of

_COPIES = {"copy_", "_foreach_copy_", "_to_copy", "clone"}
_BLANKS = {"empty_like", "zeros_like"}
"""Their results have no history, like an optimizer's state that was loaded."""


def record(func: Operator, args: Any, kwargs: Any, result: Any, *, reads_first: bool = True) -> None:
    """Without `reads_first`, the first argument gives only its shape."""
    results = targets_of(func, args, kwargs) or (result if isinstance(result, list | tuple) else [result])
    name = name_of(func)
    if name in _BLANKS or not any(isinstance(tensor, ShardedTensor) for tensor in results):
        return
    read = args if reads_first and name not in OVERWRITES else args[1:]
    if name.startswith("_fused_"):  # Each step count would cost a fingerprint.
        read = args[:2]
    arguments = [*read, *kwargs.values()]
    # A row must not depend on the other rows. Those of ignored parameters differ between ranks.
    has_rows = name.startswith(("_foreach_", "_fused_"))
    columns = [value for value in arguments if has_rows and type(value) is list]
    common = [value for value in arguments if not (has_rows and type(value) is list)]
    call, operands = digest_of([func, *common, *kwargs]), tensors_in(common, {})
    for at, tensor in enumerate(results):
        if isinstance(tensor, ShardedTensor):
            output, row = divmod(at, len(args[0]) if has_rows else 1)
            cells = [column[row] for column in columns]
            numbers = [cell for cell in cells if not isinstance(cell, Tensor)]
            how = () if name in _COPIES else (call, output, digest_of(numbers) if numbers else 0)
            _record_result(tensor, [*cells, *operands], how)


def _record_result(tensor: ShardedTensor, operands: Sequence[Any], how: tuple[int, ...]) -> None:
    """Without `how` it is a copy, and has its source's history unless it is also a cast."""
    sharded = [operand for operand in operands if isinstance(operand, ShardedTensor)]
    if not how and any(operand.dtype != tensor.dtype for operand in sharded):
        how = (digest_of([tensor.dtype]),)
    if isinstance(tensor, ShardedView):  # The other elements stay, and it matters which are written.
        sharded, how = [tensor, *sharded], (*how, 0)
    sources = [operand._history_of_copy() for operand in sharded]
    digests = [source.digest for source in sources]
    digest, target = hash((*digests, *how)) if how else sum(digests), source_of(tensor)
    if target._is_watched:  # `before_write` has had its tensors compared.
        target._sharding.note_write(digest, to_gradient=target._owner is None)
        return
    tallies = [source.tally for source in sources if source.tally is not None]
    if not is_lazy(target.device):
        tallies += [fingerprint(t) for t in operands if type(t) is Tensor and not t.ndim and is_plain(t)]
    target._history = History(digest, functools.reduce(torch.add, tallies) if tallies else None)
