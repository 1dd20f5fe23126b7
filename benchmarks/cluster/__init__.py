"""A modelled GPU cluster, on which the libraries really run. Start at `race.py`."""
