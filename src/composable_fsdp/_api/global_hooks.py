"""All that the library changes in torch for the whole process. The first model that is set up does it."""

import threading

from .._runtime.optim.optimizers import watch_optimizers
from .._runtime.optim.scalers import before_unscaling
from .._runtime.setup.assumptions import check_assumptions, warn_if_torch_is_newer
from .._runtime.setup.build import watch_modules
from .._tensor.parameter import SHARD_HOLDERS
from .._tensor.sharded import Upcast
from .._torch.scalers import watch_scalers
from .._torch.tensors import allow_foreach
from .stages import share_overflow, watch_pipelines
from .state_dict_hooks import add_optimizer_hook

_lock = threading.Lock()
_hooked = False


def hook_into_torch() -> None:
    global _hooked
    with _lock:
        if _hooked:
            return
        check_assumptions()
        warn_if_torch_is_newer()
        _hooked = True
        watch_modules()
        watch_optimizers(add_optimizer_hook)
        watch_scalers(before_unscaling, share_overflow)
        watch_pipelines()
        allow_foreach(*SHARD_HOLDERS, Upcast)
