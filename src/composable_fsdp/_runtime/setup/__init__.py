"""Turns a module into units: scan, validate, shard, connect and materialize."""
