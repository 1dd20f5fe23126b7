"""Quantized weights, float8 training, and 8-bit and 4-bit optimizers.

Buckets, the schedule and the transports know none of this: they see vectors of bytes, behind an `Adapter`.
"""
