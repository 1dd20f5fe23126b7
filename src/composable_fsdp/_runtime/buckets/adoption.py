"""Tells whether a replica's gradient may be averaged in place and become `.grad`, which saves a copy.

torch lets `.grad` adopt a gradient that nothing else refers to. We also write to it while backward goes on,
so nothing else may refer to its memory either.
"""

import functools
import sys
from typing import Any

import torch

from ..._torch.autograd import accumulator, base_of
from ..._torch.tensors import Unobserved, storage_holders, use_count


def references(grads: tuple[Any]) -> tuple[int, ...]:
    """Counts those to the argument of a hook on an accumulator. The hook must not have named it yet."""
    grad = grads[0]
    if type(grad) is not torch.Tensor or grad.layout is not torch.strided or not grad.is_contiguous():
        return ()
    base, storage = base_of(grad), grad.untyped_storage()
    if not storage.resizable() or storage.nbytes() != grad.nbytes or grad.is_conj() or grad.is_neg():
        return ()
    counts = sys.getrefcount(grad), use_count(grad), storage_holders(storage)
    return counts if base is None else (*counts, sys.getrefcount(base), use_count(base))


@functools.cache
def of_sole_owner() -> frozenset[tuple[int, ...]]:
    """What `references` gives for a new tensor, and for a view of one. It depends on torch and on Python."""
    found = []
    with Unobserved(), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(_same, _same):
        for use in (torch.sin, lambda param: param.view(-1).sin()):
            param = torch.zeros(2, 2, device="cpu", requires_grad=True)
            node = accumulator(param)
            node.register_prehook(lambda grads: found.append(references(grads)))
            use(param).sum().backward()
    return frozenset(filter(None, found))


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
