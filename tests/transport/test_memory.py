"""How much of a host's memory a rank counts as its own."""

from unittest import mock

import pytest
import torch

from composable_fsdp._transport import memory


@pytest.mark.parametrize(("launched", "sharing"), [("2", 2), (" 2 ", 2), ("8", 4), ("", 4), ("0", 4)])
def test_ranks_share_a_host_as_the_launcher_says_or_else_all_do(monkeypatch, launched, sharing):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", launched)
    with mock.patch.object(memory.Path, "read_text", return_value="MemAvailable: 64 kB"):
        assert memory.spare_bytes(torch.device("cpu"), 4) == 32 * 1024 // sharing
