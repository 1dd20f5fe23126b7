"""Modules: their hooks, their state and their parameters."""
