"""Where a module holds a tensor."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class TensorRef:
    """One entry of a module's parameters or buffers. It follows the entry if the tensor is replaced."""

    holder: dict[str, Any]
    key: str
    name: str
    in_norm: bool
    """Whether the module is a BatchNorm or the like, whose parameters and buffers must have one dtype."""
    stays_float32: bool
    """Whether that dtype is float32. Such a module takes inputs of lower precision, and so is not cast."""
    exempt: bool
    """Whether a policy's `param_dtype_override_fn` has chosen the stored dtype for this parameter."""

    @property
    def keeps_dtype(self) -> bool:
        return self.stays_float32 or self.exempt

    @property
    def tensor(self) -> Tensor:
        tensor: Tensor = self.holder[self.key]
        return tensor
