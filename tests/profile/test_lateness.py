"""The rule that splits a wait, on times that are given."""

import pytest

from composable_fsdp._profile.lateness import (
    Arrival,
    Delay,
    delay_in,
    first_causes,
    launch_times,
    relay_times,
)
from composable_fsdp._profile.recorder import Segment


@pytest.mark.parametrize(
    ("what", "peer", "stranger", "expected"),
    [
        ("wait for gather", 0.5, 0.5, None),
        ("wait for gather", 1.75, 1.75, Delay(1, 1.75, 1)),
        ("wait for gather", 0.5, 1.75, None),  # a rank of another shard group
        ("wait for reduce", 0.5, 1.75, Delay(1, 1.75, 2)),
        ("wait for gather", 2.05, 2.05, Delay(1, 2, 1)),  # within the clocks' error
        ("reduce", 3, 3, None),  # the launch has not waited
        ("reduce", 1.5, 3, Delay(1, 1.5, 1)),
        ("sync point", 0.5, 3, Delay(1, 2, 2)),  # the host was there, and its device still busy
        ("forward", 1.5, 1.5, None),
    ],
)
def test_only_the_time_before_the_last_arrival_is_lateness(what, peer, stranger, expected):
    assert delay_in(Segment(1, 2, what, 0), [Arrival(peer, 1)], [Arrival(stranger, 2)], 0.1) == expected


def test_a_launch_may_wait_for_an_earlier_message_and_never_for_a_later_one():
    arrivals = [Arrival(1.5, 1), Arrival(1.75, 1), Arrival(3, 1)]
    assert delay_in(Segment(1, 2, "reduce", 0), arrivals, arrivals, 0) == Delay(1, 1.5, 1)
    assert delay_in(Segment(1, 2, "reduce", 2), arrivals, arrivals, 0) == Delay(1, 1.75, 1)


def test_a_sum_across_replicas_starts_with_the_next_reduction_or_the_wait():
    spans = [("reduce", 0), ("gather", 1), ("reduce", 2), ("wait for reduce", 0), ("reduce", 2)]
    spans += [("wait for reduce", 2), ("sync point", 3)]
    segments = [Segment(at, at + 1, *span) for at, span in enumerate(spans)]
    assert launch_times(segments, 4) == [0, 1, 2, 6]
    assert relay_times(segments, 4) == [2, 1, 5, 6]


def test_blame_passes_along_a_chain_and_never_back():
    delays = {1: [Delay(1, 4, 2), Delay(5, 6, 0)], 2: [Delay(0, 2, 3)], 3: [Delay(0, 9, 1)]}
    assert list(first_causes(Delay(0, 7, 1), delays, {0})) == [(0, 1, 1), (1, 2, 3), (2, 4, 2), (4, 7, 1)]
