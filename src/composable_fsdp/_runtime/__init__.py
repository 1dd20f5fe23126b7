"""The engine. Its layers, lowest first: buckets, memory, schedule, step, runtime.py, units, optim, setup.

A file imports only from its own layer and from lower ones. docs/architecture.md follows a step.
"""
