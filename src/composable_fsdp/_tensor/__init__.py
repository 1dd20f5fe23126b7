"""The type of a sharded parameter, its gradient, and the optimizer state made from them."""

from . import dispatch
from .parameter import ShardedParameter
from .sharded import ShardedTensor

__all__ = ["ShardedParameter", "ShardedTensor", "dispatch"]
