"""Says what a sharded step will cost, without ranks and without weights.

It drives the real runtime on the meta device, as rank 0 of ranks that don't exist (`wire`). The model's own
forward and backward are slow there, so they run once, on one rank (`trace`). For each strategy and number
of ranks, a replay model with the same parameters is then sharded, and repeats the model's use of them.
"""

from .planning import Plan, plan

__all__ = ["Plan", "plan"]
