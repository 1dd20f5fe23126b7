"""Gathering and reducing: the only code that knows a back end."""
