"""Each method of `Tensor` and each overridable function gives the plain result. A few are refused."""

import inspect
import warnings

import pytest
import torch
from support.ranks import on_ranks
from torch import nn
from torch.overrides import get_overridable_functions, get_testing_overrides

from composable_fsdp import ShardingError, fully_shard
from composable_fsdp.testing import whole

SIZE = 3
FILLERS = [
    lambda: torch.linspace(0.1, 0.9, SIZE * SIZE).view(SIZE, SIZE),
    lambda: 1,
    lambda: 0.5,
    lambda: (0,),
    lambda: torch.tensor([2, 0]),
    lambda: torch.eye(SIZE) > 0,
    lambda: lambda *numbers: sum(numbers) + 1,
]
ABOUT_MEMORY = {"is_set_to", "is_shared", "storage", "storage_offset", "storage_type", "untyped_storage"}
"""They answer for this rank's part."""
NOT_COMPARABLE = "__reduce_ex__", "__dlpack_device__"
READ_MEMORY_IN_C = "fbgemm_", "choose_qparams_optimized"
"""They never reach dispatch, so the error is torch's."""
REFUSED = {
    *("as_strided_", "set_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_", "unsqueeze_"),
    *("const_data_ptr", "data_ptr", "share_memory_"),
}
"""They change a shape in place, or need the whole in one piece of memory. No other may raise."""
UNINITIALIZED = {"empty_like", "new", "new_empty", "new_empty_strided", "resize", "resize_as"}


def name_of(function):
    return function.__self__.__name__ if function.__name__ == "__get__" else function.__name__


def functions():
    methods = [getattr(torch.Tensor, name) for name in dir(torch.Tensor) if not name.startswith("_")]
    overridable = [function for group in get_overridable_functions().values() for function in group]
    found = [f for f in dict.fromkeys([*filter(callable, methods), *overridable]) if hasattr(f, "__name__")]
    found = [f for f in found if f.__name__ != "__get__" or hasattr(f.__self__, "__name__")]
    public = (f for f in found if not name_of(f).startswith("_") or name_of(f).endswith("__"))
    return [f for f in public if not name_of(f).startswith(NOT_COMPARABLE)]


def ways_to_call(function):
    """Each required argument after the first is one of the fillers."""
    formals = inspect.signature(
        get_testing_overrides().get(function, lambda x, y=None: 0)
    ).parameters.values()
    count = (
        sum(formal.default is formal.empty and formal.kind < formal.VAR_POSITIONAL for formal in formals) - 1
    )
    yield ()
    for first in FILLERS:
        yield (first,)
        for rest in FILLERS if count > 1 or function.__name__ == "map_" else ():
            yield (first, *[rest] * max(count - 1, 1))


def call(function, tensor, fillers):
    is_method = getattr(torch.Tensor, function.__name__, None) is function
    bound = getattr(tensor, function.__name__) if is_method else lambda *args: function(tensor, *args)
    torch.manual_seed(0)
    with torch.no_grad():
        return bound(*(filler() for filler in fillers))


def values_of(result):
    if isinstance(result, torch.Tensor):
        result = whole(result)
        return result.dequantize() if result.is_quantized else result.to_dense()
    if isinstance(result, tuple | list):
        return [values_of(item) for item in result]
    return result if isinstance(result, bool | int | float | complex) else 0


def first_call_that_works(function, start):
    for fillers in ways_to_call(function):
        plain = nn.Parameter(start.clone())
        try:
            return fillers, values_of([call(function, plain, fillers), plain])
        except Exception:
            continue
    return None


@pytest.mark.cpu_only
@pytest.mark.slow
@pytest.mark.transports("collectives")
@on_ranks
def test_every_function_gives_the_plain_result_or_is_known_to_be_refused():
    warnings.simplefilter("ignore")
    start, wrong, refused, tried = torch.eye(SIZE) * 0.5 + 0.125, [], set(), set()
    model = fully_shard(nn.Linear(SIZE, SIZE, bias=False))
    for function in functions():
        name = name_of(function)
        if not (found := first_call_that_works(function, start)):
            continue
        model.weight.data = start
        model.weight.requires_grad_()
        tried.add(name)
        try:
            got = values_of([call(function, model.weight, found[0]), model.weight])
            if name not in ABOUT_MEMORY | UNINITIALIZED:
                torch.testing.assert_close(got, found[1], equal_nan=True)
        except ShardingError:
            refused.add(name)
        except Exception as error:
            if not (name.startswith(READ_MEMORY_IN_C) and type(error) is RuntimeError):
                wrong.append(f"{name}: {error!r:.200}")
    warnings.simplefilter("error")
    assert not wrong, "\n".join(wrong)
    assert refused == REFUSED & tried
    assert len(tried) > 600
