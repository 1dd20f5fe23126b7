"""Vets a cluster: trains a small model in each way, and measures each collective."""
