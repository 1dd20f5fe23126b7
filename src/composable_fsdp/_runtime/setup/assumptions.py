"""Checks, before the first model is set up, that torch and Python behave as the engine needs them to.

The engine counts references to tell whether it may use a tensor again, and reads the call stack to tell
whether a forward is still running. If either stopped working, results would be wrong and nothing would raise.
"""

import platform
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from ..._errors import ShardingError
from ..._torch.frames import in_module_cast, running_calls
from ..._torch.tensors import Unobserved, storage_holders
from ..._torch.versions import torch_release
from ..._transport.storage import ReusedTensors

NEWEST_TESTED = 2, 16


def check_assumptions() -> None:
    checks = {
        "count the references to a tensor": _counts_references,
        "count the tensors on a storage": _counts_storage_holders,
        "see a module's calls on the stack": _sees_module_calls,
    }
    with Unobserved():
        failed = [name for name, check in checks.items() if not check()]
    if failed:
        raise ShardingError(
            f"With torch {torch.__version__} on Python {platform.python_version()} the library can't "
            f"{' or '.join(failed)}. Upgrade composable-fsdp, or use torch {_newest()} on CPython."
        )


def warn_if_torch_is_newer() -> None:
    if torch_release() > NEWEST_TESTED:
        warnings.warn(
            f"composable-fsdp is tested up to torch {_newest()}, and this is {torch.__version__}. "
            "Run `python -m composable_fsdp check` before you rely on it.",
            stacklevel=2,
        )


def _newest() -> str:
    return ".".join(map(str, NEWEST_TESTED))


def _tensor() -> Tensor:
    return torch.empty(1, device="cpu")


def _counts_references() -> bool:
    by_python, by_torch = ReusedTensors([_tensor()]), ReusedTensors([_tensor()])
    alone = not by_python.is_shared()
    holders = [by_python[0], _tensor()]
    holders[1].grad = by_torch[0]
    return alone and by_python.is_shared() and by_torch.is_shared()


def _counts_storage_holders() -> bool:
    tensors = [_tensor()]
    alone = storage_holders(tensors[0].untyped_storage())
    tensors.append(tensors[0].detach())
    return (alone, storage_holders(tensors[0].untyped_storage())) == (1, 2)


class _Probe(nn.Module):
    def forward(self, tensor: Tensor) -> Tensor:
        self.seen = running_calls(self), in_module_cast()
        return tensor


def _sees_module_calls() -> bool:
    probe: Any = _Probe()
    probe.register_buffer("buffer", probe(_tensor()))
    in_call = probe.seen
    probe._apply(probe.forward)
    return (in_call, probe.seen) == ((1, False), (0, True))
