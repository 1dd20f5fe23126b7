"""Records what an operation has made of each sharded result.

One digest stands for the operation, its arguments and its sharded operands. For a weight or a gradient the
ranks compare it at the next sync point. Any other tensor keeps it as its `History`.
"""

import functools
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
_WITHOUT_HISTORY = {"empty_like", "zeros_like", "new_empty", "new_zeros"}
"""Their results have no history, like an optimizer's state that was loaded."""


def record(func: Operator, args: Any, kwargs: Any, result: Any, *, reads_first: bool = True) -> None:
    """Without `reads_first`, the first argument gives only its shape."""
    results = targets_of(func, args, kwargs) or (result if isinstance(result, list | tuple) else [result])
    name = name_of(func)
    if name in _WITHOUT_HISTORY or not any(isinstance(tensor, ShardedTensor) for tensor in results):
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
    tensor_columns = [column for column in columns if isinstance(column[0], Tensor)]
    number_columns = [column for column in columns if not isinstance(column[0], Tensor)]
    rows = len(next(value for value in args if type(value) is list)) if has_rows else 1
    for row in range(rows):
        outputs = [tensor for tensor in results[row::rows] if isinstance(tensor, ShardedTensor)]
        if not outputs:
            continue
        how: tuple[int, ...] = () if name in _COPIES else (call,)
        for column in number_columns:
            how += (digest_of([column[row]]),)
        _record_row(outputs, [column[row] for column in tensor_columns] + operands, how)


def _record_row(outputs: list[ShardedTensor], operands: list[Tensor], how: tuple[int, ...]) -> None:
    """`how` has the digests of the operation and its numbers, and is empty for a copy.

    A copy takes its source's history, unless it casts into a tensor that is no weight or gradient.
    """
    first, runtime = outputs[0], outputs[0]._sharding.runtime
    digests, tallies, numbers = [], [], []
    for output in outputs:
        if isinstance(output, ShardedView):  # The other elements stay, and it matters which are written.
            operands, how = [output, *operands], (*how, 0)
    for operand in operands:
        if isinstance(operand, ShardedTensor):
            history = operand._history_of_copy()
            if operand._sharding.runtime is runtime:  # Another's keys and steps may differ between our ranks.
                digests.append(history.digest)
            if history.tally is not None:
                tallies.append(history.tally)
            if not how and operand.dtype != first.dtype and not first._is_watched:
                how = (digest_of([first.dtype]),)
        elif type(operand) is Tensor and not operand.ndim and is_plain(operand):
            numbers.append(operand)
    digest = hash((*digests, *how)) if how else sum(digests)
    for position, target in enumerate(map(source_of, outputs)):
        name, key = target._sharding.name, target._sharding.key
        if not target._has_history:  # `before_write` has had its tensors compared.
            target._sharding.runtime.note_write(name, key, digest, to_gradient=target._is_gradient)
            continue
        if target._is_watched:  # a deep copy of a parameter, whose tensors have been compared too
            target._history = History(digest + position)
            target._sharding.runtime.note_change(name, digest)
            continue
        if numbers and not is_lazy(target.device):
            tallies, numbers = [*tallies, *map(fingerprint, numbers)], []
        tally = functools.reduce(torch.add, tallies) if tallies else None
        target._history = History(digest + position, tally)
