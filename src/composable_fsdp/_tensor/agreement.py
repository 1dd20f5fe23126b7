"""A whole tensor is written into a sharded one, and may not be the same on all ranks.

Each rank keeps its own rows of it. For random values that is as good as any one rank's, and costs no
message. For values that come from a rank's batch it would be wrong.

Note [Gradients by hand]: a program that has taken its own gradients goes on to `p.grad += g` or
`p.data -= lr * g`. Nothing tells `g` from another tensor, so from then on all are averaged. That
leaves one that is equal on all ranks as it is.
"""

import torch
from torch import Tensor

from .._errors import ShardingError
from .._torch.tensors import Unobserved
from .sharded import ShardedTensor


def agreed(whole: Tensor, target: ShardedTensor) -> Tensor:
    """What to write into `target` in place of this rank's `whole`."""
    place, topology = target._place, target._place.topology
    inexact = whole.is_floating_point() or whole.is_complex()
    if not inexact or topology.size == 1 or place.ranks.filling or place.ranks.stepping:
        return whole
    if not (place.by_hand or target._improvised or topology.replicas.size > 1):
        return whole
    place.ranks.meet(f"writing a whole tensor into {place.name}, or into one made from it")
    with Unobserved():
        mine = whole.detach().to_dense().to(topology.device)
        first = topology.broadcast(mine.clone())
        if not (place.by_hand or target._improvised):
            return first.to(whole.device)
        gap = torch.where((mine == first) | (mine.isnan() & first.isnan()), 0, mine - first)
        if place.by_hand and place.mean:
            return (first + topology.sum(gap) / topology.size).to(whole.device)
        if topology.sum(gap.any().float()).item():
            raise ShardingError(
                f"The ranks write different values into a sharded tensor that is, or is like, {place.name}. "
                "Keep a rank's own values in a plain tensor, such as torch.zeros(param.shape). To have its "
                "gradient reduced, assign it to .grad."
            )
    return whole
