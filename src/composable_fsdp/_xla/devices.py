"""What the rest of the library needs to know of an XLA device. This file does not import torch_xla."""

import sys
from typing import Any

import torch


def is_lazy(device: torch.device) -> bool:
    """Whether operations on `device` are traced, and compiled later.

    Its tensors have no address and no memory format, and each slice that is read is a program to compile.
    Where a transport is at hand, its `lazy` says the same.
    """
    return device.type == "xla"


def generator_of(device: torch.device) -> Any:
    """The module with `get_rng_state` and `set_rng_state` for an accelerator."""
    return sys.modules["torch_xla.core.xla_model"] if is_lazy(device) else torch.get_device_module(device)
