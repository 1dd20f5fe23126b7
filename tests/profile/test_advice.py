from dataclasses import replace

import pytest

from composable_fsdp._profile.advice import Setup, advise

BASE = Setup("Model", "cuda", [0, 1], compute_itemsize=2, reduce_itemsize=2, unit_bytes=10, full_bytes=100)


@pytest.mark.parametrize(
    ("longest", "changes", "spare", "expected"),
    [
        ("rest", {}, 50, "Speed up the computation"),
        ("rest", {"offloads": True, "shard_bytes": 50}, 500, "Turn off CPU offload"),
        ("rest", {"offloads": True, "shard_bytes": 50}, 50, "Speed up the computation"),
        ("late_ranks", {}, 50, "wait in turn for ranks 0, 1."),
        ("gathers", {"prefetches": False}, 50, "prefetch=0"),
        ("gathers", {}, 50, 'memory="auto"'),
        ("gathers", {"uses_fsdp2_api": True}, 50, "COMPOSABLE_FSDP_MEMORY=auto"),
        ("gathers", {"compute_itemsize": 4}, 5, "MixedPrecision(param_dtype=torch.bfloat16)"),
        ("gathers", {"has_budget": True}, 50, "Shard within each host"),
        ("reductions", {}, 50, "hold gradients"),
        ("reductions", {"takes_budget": False}, 100, "no_sync(model)"),
        (
            "reductions",
            {"reduce_itemsize": 4, "uses_fsdp2_api": True},
            5,
            "MixedPrecisionPolicy(reduce_dtype",
        ),
        ("reductions", {}, 5, "larger batch"),
        ("sync_points", {}, 50, "larger batch"),
    ],
)
def test_the_advice_is_the_first_remedy_that_can_be_applied(longest, changes, spare, expected):
    seconds = dict.fromkeys(["gathers", "reductions", "late_ranks", "sync_points", "rest"], 0.01)
    data = {
        "steps": 1,
        "forwards": 2,
        "synced_backwards": 2,
        "seconds": seconds | {longest: 0.96, "total": 1.0},
        "late_ranks": [{"rank": 1, "seconds": 0.9}, {"rank": 0, "seconds": 0.8}, {"rank": 2, "seconds": 0.1}],
        "sent_bytes": {"gathers": 1, "reductions": 1},
    }
    assert expected in advise(data, replace(BASE, **changes), spare=spare, shards_cross_hosts=True)
