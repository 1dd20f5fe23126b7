"""What an optimizer keeps and what its step allocates, found by running it on the meta device."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._api.arguments import wrong
from .._errors import ShardingError
from .._layout import Cut, Shape
from .._quantized.low_bit import LEAST_QUANTIZED, StateForm, library_of
from .._text import first_line
from .._tree import leaves
from .meter import META, Meter

Factory = Callable[[list[nn.Parameter]], Optimizer]

NAMED: dict[str, Factory | StateForm] = {
    "adamw": torch.optim.AdamW,
    "adamw-fused": functools.partial(torch.optim.AdamW, fused=True),
    "adam": torch.optim.Adam,
    "adam-fused": functools.partial(torch.optim.Adam, fused=True),
    "adamw-8bit": StateForm(moments=2, bits=8, block=256),
    "adamw-4bit": StateForm(moments=2, bits=4, block=128),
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
    optimizer: str | Factory, params: Sequence[tuple[Cut, torch.dtype]], *, fused_kernels: bool
) -> tuple[int, int]:
    """The first rank's state, and the most that a step needs beside it. Step counters are left out."""
    factory = _form_or_factory(NAMED[optimizer] if isinstance(optimizer, str) else optimizer)
    if isinstance(factory, StateForm):
        return _low_bit_bytes(factory, [cut for cut, _ in params], fused_kernels)
    state = at_once = largest = 0
    for (shape, dtype), count in Counter((cut.shard_shape(0), dtype) for cut, dtype in params).items():
        kept, passing, together = _probe(factory, shape, dtype, fused_kernels)
        state += count * kept
        at_once += count * passing // 2 * together
        largest = max(largest, passing * (not together))
    return state, max(at_once, largest)


def bytes_in_parts(
    optimizer: str | Factory, parts: Sequence[Sequence[tuple[Cut, torch.dtype]]], *, fused_kernels: bool
) -> tuple[int, int]:
    """The same on the device, when an offloaded optimizer's step takes the most there.

    While one part is stepped, the next one's state arrives and the last one's leaves.
    """
    of_part = functools.cache(functools.partial(optimizer_bytes, optimizer, fused_kernels=fused_kernels))
    sizes = [of_part(tuple(part)) for part in parts]
    moments = [
        (sum(state for state, _ in sizes[max(at - 1, 0) : at + 2]), temporaries)
        for at, (_, temporaries) in enumerate(sizes)
    ]
    return max(moments, key=sum, default=(0, 0))


def _form_or_factory(factory: Factory | StateForm) -> Factory | StateForm:
    """The kernels of 8-bit and 4-bit optimizers do not run on the meta device."""
    if isinstance(factory, StateForm):
        return factory
    with contextlib.suppress(Exception):  # `_probe` reports it
        optimizer = factory([nn.Parameter(torch.empty(1, device=META))])
        if library := library_of(optimizer):
            return library.form(optimizer)
    return factory


def _low_bit_bytes(form: StateForm, cuts: Sequence[Cut], fused_kernels: bool) -> tuple[int, int]:
    """An unfused step holds one local shard's moments in float32, and about as many temporaries."""
    sizes, state = [math.prod(cut.shard_shape(0)) for cut in cuts], 0
    for cut, size in zip(cuts, sizes, strict=True):
        is_quantized = cut.numel >= LEAST_QUANTIZED and form.bits < 32
        state += size * form.bits // 8 + 4 * math.ceil(size / form.block) if is_quantized else 4 * size
    return form.moments * state, 0 if fused_kernels else 8 * form.moments * max(sizes, default=0)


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
