"""Says what a sharded step will cost, without ranks and without weights.

A step is run once on the meta device (`trace`), which does not depend on the number of ranks. Its events
are then fed to the runtime's own layout, schedule and transport, on one rank that has no peers (`replay`).
"""

from .planning import Plan, plan

__all__ = ["Plan", "plan"]
