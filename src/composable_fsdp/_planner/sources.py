"""Turns the command line's MODEL into a module on the meta device, and a batch for it."""

import importlib
import inspect
import os
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ShardingError
from .._text import first_line
from .._tree import map_instances
from . import hub
from .meter import META

_FUNCTION = re.compile(r"(?P<module>.+\.py|[\w.]+):(?P<name>[A-Za-z_][\w.]*)")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def load(
    source: str,
    *,
    batch: int | None,
    seq: int | None,
    dtype: torch.dtype | None,
    attention: str | None,
    quantized: bool = False,
) -> tuple[nn.Module, Any]:
    source = source.strip()
    path, inputs = Path(os.path.expanduser(source)), None
    sizes = {"batch": batch or 1, "seq": seq} if batch or seq else {}
    if source and path.exists():
        if path.is_dir() and not (path := path / "config.json").is_file():
            raise ShardingError(f"{source} has no config.json.")
        if path.suffix == ".py":
            raise ShardingError(f"Name the function that builds the model, as in {source}:build.")
        model = hub.model_from(hub.read_config(path), str(path), attention, quantized)
    elif match := _FUNCTION.fullmatch(source):
        if attention:
            raise ShardingError(f"--attention is for Hugging Face configs. {source} chooses its own.")
        model, inputs = _call(_find(match["module"], match["name"]), source, sizes)
    elif _HUB_NAME.fullmatch(source) and path.suffix not in (".json", ".py"):
        model = hub.model_from(hub.fetch_config(source), source, attention, quantized)
    else:
        raise ShardingError(f"There is no file or folder {source!r}.")
    if dtype:
        for param in model.parameters():  # as loading in a dtype does, this leaves the buffers alone
            param.data = param.data.to(dtype) if param.is_floating_point() else param.data
        inputs = map_instances(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, inputs)
    if sizes and inputs is None:
        if not hasattr(model, "main_input_name"):
            raise ShardingError(f"To count activations, {source} must return the model and its inputs.")
        try:
            inputs = hub.inputs_for(model, batch or 1, seq)
        except ShardingError:
            raise
        except (RuntimeError, TypeError) as error:
            raise ShardingError(f"There is no such batch for {source}: {first_line(error)}") from error
    return model, inputs


def _find(module: str, name: str) -> Callable[..., Any]:
    """As under `python -m` or `python file.py`, the user's own folder comes first on the path."""
    is_file, file = module.endswith(".py"), os.path.expanduser(module)
    folder = os.path.dirname(os.path.abspath(file)) if is_file else os.getcwd()
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        names = runpy.run_path(file) if is_file else vars(importlib.import_module(module))
    except SystemExit as error:
        raise ShardingError(
            f'{module} exits as it is imported. Put its script under if __name__ == "__main__".'
        ) from error
    except Exception as error:
        raise ShardingError(f"{module} can't be imported: {first_line(error)}") from error
    first, *rest = name.split(".")
    found = names.get(first) if is_file else getattr(sys.modules[module], first, None)
    for attribute in rest:
        found = getattr(found, attribute, None)
    if not callable(found) or isinstance(found, nn.Module):
        raise ShardingError(f"{module} has no function or class named {name}.")
    function: Callable[..., Any] = found
    return function


def _call(function: Callable[..., Any], source: str, sizes: dict[str, int | None]) -> tuple[nn.Module, Any]:
    try:
        wanted = inspect.signature(function).parameters
        given = {key: size for key, size in sizes.items() if size and key in wanted}
        with torch.device(META):
            result = function(**given)
    except (Exception, SystemExit) as error:
        raise ShardingError(f"{source} raised {type(error).__name__}: {first_line(error)}") from error
    model, inputs = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(model, nn.Module):
        found = type(model).__name__
        raise ShardingError(f"{source} must return a module, or a module and its inputs, not a {found}.")
    ignored = [
        key for key, size in sizes.items() if size and key not in given and (key, size) != ("batch", 1)
    ]
    if inputs is not None and ignored:
        raise ShardingError(f"{source} makes its own inputs and has no argument named {ignored[0]}.")
    return model, inputs
