"""Spreads a feature's cases over the transports, since real libraries are slow to run."""

import pytest
from support.ranks import TRANSPORTS

REAL = ("shared-memory", "collectives")


def in_turns(names, cases):
    """As `parametrize`, for a test that takes `ranks`. The cases take turns on the real transports.

    Every other pair of a case and a transport is marked `soak`.
    """
    names, cases = names.split(), list(cases)
    assert len(cases) >= len(REAL), "each transport needs a case"
    pairs = [
        pytest.param(
            transport,
            *(case if len(names) > 1 else [case]),
            marks=() if transport == REAL[turn % len(REAL)] else pytest.mark.soak,
        )
        for turn, case in enumerate(cases)
        for transport in TRANSPORTS
    ]
    return pytest.mark.parametrize(["ranks", *names], pairs, indirect=["ranks"])
