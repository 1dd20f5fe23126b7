import os
from collections import defaultdict

import hypothesis
import pytest
from support.ranks import TRANSPORTS, Ranks, prepare_rank

from composable_fsdp.testing import RankPool

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("quick", max_examples=12, derandomize=True, **_COMMON)
hypothesis.settings.register_profile(
    "soak", max_examples=int(os.environ.get("SOAK_EXAMPLES", 500)), print_blob=True, **_COMMON
)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption("--once", action="store_true", help="of the tests on ranks, run one case of each")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Each test runs on every transport, and each of its cases on one. Other pairs are left to the soak."""
    tests = defaultdict(lambda: defaultdict(list))
    for item in items:
        spec = getattr(item, "callspec", None)
        if spec and "ranks" in spec.params:
            tests[item.path, item.originalname][spec.params["ranks"]].append(item)
    for number, by_transport in enumerate(tests.values()):
        for turn, cases in enumerate(by_transport.values()):
            period = min(len(cases), len(by_transport))
            kept = cases[turn % period :: period]
            if config.getoption("once"):
                kept = kept[:1] if turn == number % len(by_transport) else []
            for item in set(cases) - set(kept):
                item.add_marker("soak")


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
