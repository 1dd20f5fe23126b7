"""The host memory from which a background save writes."""

from unittest import mock

import pytest
import torch
from support.ranks import on_accelerators

from composable_fsdp._checkpoint import staging

MIB, GIB = 1 << 20, 1 << 30


def pinned_for(size):
    """torch's allocator rounds up to a power of two."""
    return 1 << (size - 1).bit_length()


@pytest.mark.parametrize(
    "sizes", [[GIB] * 33, [86 * MIB, 32 * MIB, 64] * 290, [1100 * MIB] * 30 + [5 * MIB] * 99]
)
def test_little_more_is_pinned_than_is_saved(sizes):
    places = staging.arrange(sizes, capacities := [], [])
    assert sum(map(pinned_for, capacities)) < 1.1 * sum(sizes)
    ends = [0] * len(capacities)
    for (block, start), size in sorted(zip(places, sizes, strict=True)):
        assert ends[block] <= start and start + size <= capacities[block]
        ends[block] = start + size


@on_accelerators
def test_the_blocks_serve_again_and_grow_by_what_is_new():
    parts = {"empty": torch.ones(0), "flags": torch.ones(3).bool()}
    parts |= {str(number): torch.randn(number, 1000) for number in (100, 7, 30)}
    kept = staging.Staging(lasting=True)
    with mock.patch.object(staging, "_block_of", wraps=staging._block_of) as made:
        torch.testing.assert_close(copies := kept.copy(parts), parts)
        assert copies["100"].is_pinned()
        assert sum(pinned_for(call.args[0]) for call in made.call_args_list) < 700_000
        made.reset_mock()
        torch.testing.assert_close(kept.copy(parts), parts)
        assert not made.called
        parts["more"] = torch.randn(30, 1000)
        torch.testing.assert_close(kept.copy(parts), parts)
        assert made.call_count == 1
