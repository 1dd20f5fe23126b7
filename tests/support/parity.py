"""Parity with one process, where `Twins` does not fit."""

import torch

from composable_fsdp.testing import whole


def assert_same_on_equal_batches(build, shard, work, steps=4):
    """For forwards with side effects, which `Twins` would run once for each rank."""
    results = []
    for prepare in (lambda model: model, shard):
        torch.manual_seed(0)
        model = prepare(build())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(steps):
            work(model)
            optimizer.step()
            optimizer.zero_grad()
        results.append({name: whole(param) for name, param in model.named_parameters()})
    torch.testing.assert_close(*results)
