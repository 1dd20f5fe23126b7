"""The engine. Its layers, lowest first: buckets, schedule, step, runtime.py, units, optim, setup, join.

A file imports only from its own layer and from lower ones. docs/architecture.md follows a step.
"""
