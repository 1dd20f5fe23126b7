import multiprocessing.forkserver
import os

import hypothesis
import pytest
import torch
from support.device import require_simulator
from support.matrix import GPU, SIMULATED, leave_cases_to_the_soak, variants_of
from support.ranks import Pools, Ranks

PRELOADED = [
    *("composable_fsdp.testing.strategies", "pytest", "safetensors.torch", "torch._dynamo"),
    *(f"torch.distributed.{name}" for name in ("checkpoint", "fsdp", "pipelining", "tensor.parallel")),
]
"""By the process that ranks are forked from, so that they start quickly. It can't import the tests."""
_HUGGING_FACE = ["peft", "transformers.trainer", "transformers.models.llama.modeling_llama"]
ALSO_PRELOADED = {
    "integrations": _HUGGING_FACE,
    "quantized": ["bitsandbytes", "torchao", *_HUGGING_FACE],
    "stores": ["s3fs"],
}
"""By the folder of the tests that need them."""

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("quick", max_examples=8, derandomize=True, **_COMMON)
hypothesis.settings.register_profile(
    "soak", max_examples=int(os.environ.get("SOAK_EXAMPLES", 500)), print_blob=True, **_COMMON
)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="run the tests of accelerators on real GPUs, and no others"
    )


def pytest_configure(config):
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The same tests run on every host.
    elif not torch.cuda.is_available():
        raise pytest.UsageError("--gpu needs a GPU, and torch sees none.")


def pytest_generate_tests(metafunc):
    for fixture in ("ranks", "wire", "accelerated", "simulator"):
        if fixture in metafunc.fixturenames:
            variants = variants_of(metafunc.definition, fixture, on_gpus=metafunc.config.getoption("gpu"))
            metafunc.parametrize(fixture, variants, indirect=True, scope="session")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    leave_cases_to_the_soak(items)
    if config.getoption("gpu"):
        items[:] = [item for item in items if item.get_closest_marker(GPU)]


def pytest_collection_finish(session):
    folders = {item.path.parent.name for item in session.items}
    more = [name for folder, names in ALSO_PRELOADED.items() if folder in folders for name in names]
    multiprocessing.set_forkserver_preload(PRELOADED + more)
    multiprocessing.forkserver.ensure_running()


@pytest.fixture(scope="session")
def pools():
    pools = Pools()
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture(autouse=True)
def _stop_idle_pools(pools):
    yield
    pools.finish_test()


@pytest.fixture
def current_device(monkeypatch):
    """For DTensors, pipelines and FSDP2, which need the rank's device to be the current one."""
    monkeypatch.setenv("TEST_ON_CURRENT_DEVICE", "1")


def _ranks_on(variant, pools):
    if variant.transport == SIMULATED:
        require_simulator()
    return Ranks(pools, *variant)


@pytest.fixture(scope="session")
def ranks(request, pools):
    """`ranks(function, *args, world=2)` runs on every rank. `support.matrix` says on which transports."""
    return _ranks_on(request.param, pools)


@pytest.fixture(scope="session")
def accelerated(request, pools):
    """As `ranks`, on an accelerator only: the simulated one, or with `--gpu` real ones."""
    return _ranks_on(request.param, pools)


@pytest.fixture(scope="session")
def simulator(request, pools):
    """As `accelerated`, for what only the simulated one can tell."""
    return _ranks_on(request.param, pools)


@pytest.fixture(scope="session")
def wire(request, pools):
    """As `ranks`, on collectives only: for counts of messages, and for what no transport takes part in."""
    return _ranks_on(request.param, pools)
