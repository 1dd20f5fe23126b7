"""The rule that splits a wait, on times that are given."""

import pytest

from composable_fsdp._profile.lateness import (
    Arrival,
    Delay,
    delay_in,
    first_causes,
    first_times,
    replica_sum_times,
)
from composable_fsdp._profile.recorder import Segment


@pytest.mark.parametrize(
    ("what", "peer", "stranger", "expected"),
    [
        ("wait for reduce", 0.5, 0.5, None),
        ("wait for reduce", 1.75, 0.5, Delay(1, 1.75, 1)),
        ("wait for reduce", 1.5, 1.75, Delay(1, 1.75, 2)),
        ("wait for reduce", 2.05, 0.5, Delay(1, 2, 1)),  # within the clocks' error
        ("reduce", 3, 3, None),  # the launch has not waited
        ("reduce", 1.5, 3, Delay(1, 1.5, 1)),
        ("sync point", 0.5, 3, Delay(1, 2, 2)),  # the host was there, and its device still busy
    ],
)
def test_only_the_time_before_the_last_arrival_is_lateness(what, peer, stranger, expected):
    needs = {what: [[Arrival(peer, 1)], [Arrival(stranger, 2)]]}
    assert delay_in(Segment(1, 2, what, 0), needs, 0.1) == expected


def test_a_launch_may_wait_for_an_earlier_message_and_never_for_a_later_one():
    needs = {"reduce": [[Arrival(1.5, 1), Arrival(1.75, 1), Arrival(3, 1)]]}
    assert delay_in(Segment(1, 2, "reduce", 0), needs, 0) == Delay(1, 1.5, 1)
    assert delay_in(Segment(1, 2, "reduce", 2), needs, 0) == Delay(1, 1.75, 1)


def test_a_sum_across_replicas_starts_with_the_next_reduction_or_the_wait():
    spans = [("reduce", 0), ("gather", 1), ("reduce", 2), ("wait for reduce", 0), ("reduce", 2)]
    spans += [("wait for reduce", 2), ("sync point", 3)]
    segments = [Segment(at, at + 1, *span) for at, span in enumerate(spans)]
    assert first_times(segments, 4) == [0, 1, 2, 6]
    assert replica_sum_times(segments, 4)[::2] == [2, 5]


def test_blame_passes_along_a_chain_and_never_back():
    delays = {1: [Delay(1, 4, 2), Delay(5, 6, 0)], 2: [Delay(0, 2, 3)], 3: [Delay(0, 9, 1)]}
    assert list(first_causes(Delay(0, 7, 1), delays, {0})) == [(0, 1, 1), (1, 2, 3), (2, 4, 2), (4, 7, 1)]
