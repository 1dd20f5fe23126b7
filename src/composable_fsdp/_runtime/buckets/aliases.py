"""Warns of aliases of gathered weights that cost an extra all-gather in each step, and names the weights."""

import warnings
from collections.abc import Sequence

from torch import Tensor

from ..._errors import listing
from ..._torch.heap import live_instances
from ..._torch.tensors import address_of
from ..._transport.storage import Unsharded
from .bucket import Bucket


def warn_of_aliases(buckets: Sequence[Bucket]) -> None:
    """Call it only once: it searches all live tensors, since a storage knows only how many hold it."""
    tensors = live_instances(Tensor)
    viewed = [
        bucket.names[at] for bucket in buckets for full in bucket.aliased for at in _viewed(full, tensors)
    ]
    if viewed:
        holder, names = "A tensor", listing(dict.fromkeys(viewed))
    else:
        holder = "An autograd graph, or torch's back end,"
        names = "one of " + ", ".join(name for bucket in buckets[:1] for name in bucket.names)
    warnings.warn(
        f"{holder} still refers to the gathered copy of {names}. So its unit is gathered once more after "
        "each change to the weights, which costs time and memory. Keep the parameter itself or a clone of "
        "the weight, and drop graphs that are done with.",
        stacklevel=2,
    )


def _viewed(full: Unsharded, tensors: Sequence[Tensor]) -> list[int]:
    """The indices of the parameters in whose memory one of `tensors` starts. Our own views don't count."""
    own = {id(full.flat), *map(id, full.tensors)}
    own.update(id(view) for run in full.runs for view in (run.flat, run.own_row, *run.columns))
    own.update(id(view) for _, view in full.saved_views.values())
    for ref in full.reused:
        own.update(map(id, ref() or ()))
    starts = [start for tensor in tensors if id(tensor) not in own and (start := address_of(tensor))]
    return [
        index
        for index, weight in enumerate(full.tensors)
        if any(0 <= start - weight.data_ptr() < weight.nbytes for start in starts)
    ]
