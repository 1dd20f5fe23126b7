"""Test that a model trains the same when sharded. Needs `composable-fsdp[testing]`.

Hypothesis strategies for module trees and sharding options are in `composable_fsdp.testing.strategies`.
"""

from ._parity import Twins, assert_trains_the_same, whole
from ._pool import RankError, RankPool

__all__ = ["RankError", "RankPool", "Twins", "assert_trains_the_same", "whole"]
