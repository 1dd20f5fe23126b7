"""Lets ranks that have run out of data keep up with those that still train."""
