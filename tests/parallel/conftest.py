import pytest


@pytest.fixture(autouse=True)
def _as_torch_needs_it(monkeypatch):
    """DTensors and pipelines compute on the current device, and their launches must keep their order."""
    monkeypatch.setenv("TEST_ON_CURRENT_DEVICE", "1")
