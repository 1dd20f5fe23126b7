"""torch's FSDP2 interface on our engine. docs/fsdp2.md says what differs.

Import these names in place of torch's, or call `install()` to have torch's own names lead here.
"""

from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, UnshardHandle

from ._installing import install, uninstall
from ._module import FSDPModule, GradientReductionHandle, register_fsdp_forward_method, share_comm_ctx
from ._sharding import fully_shard

__all__ = [
    "CPUOffloadPolicy",
    "FSDPModule",
    "GradientReductionHandle",
    "MixedPrecisionPolicy",
    "OffloadPolicy",
    "UnshardHandle",
    "fully_shard",
    "install",
    "register_fsdp_forward_method",
    "share_comm_ctx",
    "uninstall",
]
