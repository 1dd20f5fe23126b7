"""Buckets of parameters that are stored and sent together, and their adapters."""
