"""`profile`: where a step's time, bytes and memory go.

`recorder.py` notes one rank's spans. At the end of the block `summary.py` brings the ranks' notes together,
with `lateness.py` and `advice.py`. `report.py` and `chart.py` show the result.
"""

from .api import profile

__all__ = ["profile"]
