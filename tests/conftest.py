import os

import hypothesis
import pytest
from support.ranks import TRANSPORTS, Ranks, prepare_rank

from composable_fsdp.testing import RankPool

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("quick", max_examples=15, derandomize=True, **_COMMON)
hypothesis.settings.register_profile(
    "soak", max_examples=int(os.environ.get("SOAK_EXAMPLES", 500)), print_blob=True, **_COMMON
)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="session")
def pools():
    """One pool for each world size, started when it is first used."""
    pools = {size: RankPool(size, initializer=prepare_rank) for size in (1, 2, 3, 4)}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="session", params=TRANSPORTS)
def ranks(request, pools):
    """`ranks(function, *args, world=2)` runs on every rank. A test that uses it runs once per transport."""
    return Ranks(pools, request.param)


@pytest.fixture(scope="session")
def wire(pools):
    """As `ranks`, on collectives only: for counts of messages, and for what no transport takes part in."""
    return Ranks(pools, "collectives")
