"""A whole tensor is written into a sharded one, and may not be the same on all ranks.

Note [Whose value]: one process would have had one value. Which one depends on where the ranks' came from.

    from gradients   Their average. That holds for all values once the program has taken a rank's own
                     gradients, as `autograd.grad` does, and for what is copied or added to a `.grad` in
                     place of autograd: during backward, or for a weight to which backward gives none.
    from a draw      Any one draw. A tensor that is replaced gets the first rank's, which keeps a matrix
                     orthogonal. In arithmetic each rank uses its own rows, which costs no message.
    from elsewhere   There is none, so they must be equal.

A plain tensor does not say where it came from. It counts as drawn if the rank's default generators have
moved since the model last ran. One that may be both is a gradient if the ranks' values differ just as their
gradients do, and must otherwise be equal. Noise from numpy, from a private generator or from long ago looks
like a value from elsewhere, so where noise or a mask makes sense a difference gets only a warning.
"""

import enum
import functools

import torch
from torch import Tensor

from .._errors import ShardingError
from .._torch.autograd import in_backward
from .._torch.tensors import Operator, Unobserved, mutated_arguments, name_of
from .sharded import ShardedTensor


class Write(enum.Enum):
    REPLACE = enum.auto()
    ADD = enum.auto()
    DIVIDE = enum.auto()
    OTHER = enum.auto()


_PARALLEL = 0.99
"""The cosine from which two vectors differ only by rounding."""

_ADDS = {"add_", "sub_", "lerp_", "addmm_", "addmv_", "addr_", "addbmm_", "index_add_", "scatter_add_"}


@functools.cache
def write_of(func: Operator) -> Write:
    name = name_of(func).removeprefix("_foreach_")
    if name == "copy_" or (name and all(index for index, _ in mutated_arguments(func))):  # as `out=` does
        return Write.REPLACE
    return Write.ADD if name in _ADDS else Write.DIVIDE if name == "div_" else Write.OTHER


def agreed(whole: Tensor, target: ShardedTensor, write: Write) -> Tensor:
    """What to write into `target` in place of this rank's `whole`. It may be collective."""
    sharding = target._sharding
    inexact = whole.is_floating_point() or whole.is_complex()
    if not inexact or not (sharding.is_divided or sharding.has_copies) or sharding.runtime.state.filling:
        return whole
    if target._is_gradient:
        may_be_own = write in (Write.REPLACE, Write.ADD) and (in_backward() or not sharding.gets_gradients)
    else:
        may_be_own = target._owner is None and not sharding.runtime.state.updating
    if may_be_own or sharding.by_hand:
        return _reconciled(whole, target, write)
    _require_equal_unless_drawn(whole, target, write)
    if not _takes_first(target, write):
        return whole
    sharding.runtime.meet(_doing(target))
    return _from_first_rank(whole, target).to(whole.device)


def _doing(target: ShardedTensor) -> str:
    return f"writing a whole tensor into {target._sharding.name}, or into one made from it"


def _takes_first(target: ShardedTensor, write: Write) -> bool:
    return write is Write.REPLACE or target._sharding.has_copies


def _from_first_rank(whole: Tensor, target: ShardedTensor) -> Tensor:
    topology = target._sharding.holders
    with Unobserved():
        return topology.broadcast(whole.detach().to_dense().to(topology.device, copy=True))


def _require_equal_unless_drawn(whole: Tensor, target: ShardedTensor, write: Write) -> None:
    """A weight may get a draw of long ago, such as a mask. Only what is added like a gradient is compared."""
    sharding, runtime = target._sharding, target._sharding.runtime
    if runtime.state.updating and sharding.gets_gradients:
        return
    drawn = runtime.draws.since_the_model_ran()
    if target._is_gradient:
        is_scale = write is Write.DIVIDE or whole.numel() == 1 < target.numel()
        compared = whole if is_scale or not drawn else None
        runtime.require_equal(f"{sharding.name}.grad", compared, may_be_noise=not is_scale)
    elif write is Write.ADD:
        sharding.has_noise |= drawn
        follows_backward = sharding.written_after != runtime.backward_passes
        if follows_backward or runtime.state.updating:
            may_be_noise = sharding.gets_gradients or not follows_backward
            runtime.require_equal(
                sharding.name, None if sharding.has_noise else whole, may_be_noise=may_be_noise
            )


def _reconciled(whole: Tensor, target: ShardedTensor, write: Write) -> Tensor:
    sharding, topology, runtime = target._sharding, target._sharding.topology, target._sharding.runtime
    said = runtime.exchange(_doing(target), [runtime.draws.since_the_model_ran(), runtime.draws.digest()])
    drew, generators = zip(*said, strict=True)
    drawn = any(drew) and len(set(generators)) > 1
    if drawn and (runtime.state.updating or not (sharding.by_hand or target._improvised)):
        return _from_first_rank(whole, target).to(whole.device) if _takes_first(target, write) else whole
    first = _from_first_rank(whole, target)
    averages = (sharding.by_hand or target._is_gradient) and not target._history.trained_alone
    with Unobserved():
        mine = whole.detach().to_dense().to(topology.device)
        gap = torch.where((mine == first) | (mine.isnan() & first.isnan()), 0, mine - first)
        if averages and sharding.mean and (not drawn or _differ_as_gradients_do(gap, target)):
            mean = first + topology.sum(gap) / topology.size
            return (mean * (topology.size / topology.divisor) if topology.divisor else mean).to(whole.device)
        if not sharding.holders.sum(gap.any().float()).item():
            return whole
    remedy = (
        "They may be gradients, which are averaged, or random numbers, which are not. Draw from one seed on "
        "all ranks, or with randn_like and its kin, and assign gradients to .grad."
        if drawn and averages
        else "Keep a rank's own values in a plain tensor, such as torch.zeros(param.shape) or "
        "param.full_tensor(). To have its gradient reduced, assign it to .grad."
    )
    raise ShardingError(
        f"The ranks write different values into a sharded tensor that is, or is like, "
        f"{sharding.name}. {remedy}"
    )


def _differ_as_gradients_do(gap: Tensor, target: ShardedTensor) -> bool:
    """Collective. Whether each rank's `gap` to the first rank's value is a multiple of its gradient's."""
    sharding = target._sharding
    own = sharding.own_gradient() if sharding.own_gradient else None
    if own is None or own.shape != gap.shape:
        own = torch.zeros_like(gap)
    own = own.detach().to_dense().to(gap)
    theirs, mine = (own - _from_first_rank(own, target)).flatten(), gap.flatten()
    alike = torch.vdot(theirs / theirs.norm(), mine / mine.norm()).abs() > _PARALLEL
    return not sharding.holders.sum((mine.any() & ~alike).float()).item()
