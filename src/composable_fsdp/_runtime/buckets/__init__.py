"""Buckets of parameters that are stored and sent together, their adapters, and the weight cache."""
