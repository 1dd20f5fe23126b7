"""What an optimizer keeps and what its step allocates, found by running it on the meta device."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._api.arguments import wrong
from .._errors import ShardingError
from .._layout import Shape
from .._text import first_line
from .._tree import leaves
from .meter import META, Meter

Factory = Callable[[list[nn.Parameter]], Optimizer]

NAMED: dict[str, Factory] = {
    "adamw": torch.optim.AdamW,
    "adamw-fused": functools.partial(torch.optim.AdamW, fused=True),
    "adam": torch.optim.Adam,
    "adam-fused": functools.partial(torch.optim.Adam, fused=True),
    "sgd": torch.optim.SGD,
    "sgd-momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "adagrad": torch.optim.Adagrad,
    "rmsprop": torch.optim.RMSprop,
}


def optimizer_of(value: object) -> str | Factory:
    if isinstance(value, str) and (name := value.strip().lower().replace("_", "-")) in NAMED:
        return name
    if not callable(value):
        raise wrong("optimizer", value, f"one of {', '.join(NAMED)}, or a function of the parameters")
    return value


def optimizer_bytes(
    optimizer: str | Factory, parts: Iterable[tuple[Shape, torch.dtype]], *, foreach: bool
) -> tuple[int, int]:
    """The state for `parts`, and the most that a step needs beside it. Step counters are left out."""
    factory = NAMED[optimizer] if isinstance(optimizer, str) else optimizer
    state = at_once = largest = 0
    for (shape, dtype), count in Counter(parts).items():
        kept, passing, together = _probe(factory, shape, dtype, foreach)
        state += count * kept
        at_once += count * passing // 2 * together
        largest = max(largest, passing * (not together))
    return state, max(at_once, largest)


def _probe(factory: Factory, shape: Shape, dtype: torch.dtype, foreach: bool) -> tuple[int, int, bool]:
    """It takes two parameters, since a loop over them holds one's temporaries while it starts the next."""
    params = [nn.Parameter(torch.empty(shape, dtype=dtype, device=META)) for _ in range(2)]
    for param in params:
        param.grad = torch.empty_like(param)
    try:
        optimizer = factory(params)
        group = optimizer.param_groups[0]
        fused = bool(group.get("fused"))
        together = foreach if group.get("foreach", False) is None else bool(group.get("foreach"))
        # The meta device has no fused kernels. They keep the same state, and allocate nothing.
        group.update({key: value for key, value in (("fused", False), ("foreach", together)) if key in group})
        optimizer.step()
        with (meter := Meter()):
            optimizer.step()
    except Exception as error:
        raise ShardingError(f"The optimizer does not run on the meta device: {first_line(error)}") from error
    values = leaves(optimizer.state[params[0]])
    kept = sum(value.nbytes for value in values if isinstance(value, Tensor) and value.is_meta)
    return kept, 0 if fused else meter.peak, together
