"""Steps from uneven batches, and the one process that they must equal."""

import torch
import torch.distributed as dist

from composable_fsdp import accumulate
from composable_fsdp.testing import whole

from .models import WIDTH, Stack


def rows_of(seed, count):
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))


def batches_for(sizes, step=0):
    """For each rank its batches. `sizes` has their numbers of rows."""
    return [
        [rows_of(1000 * step + 100 * rank + at, rows) for at, rows in enumerate(own)]
        for rank, own in enumerate(sizes)
    ]


def summed_loss(model):
    return lambda rows: (model(rows).float().square().sum(), len(rows))


def seeded_pair(shard, build=Stack):
    torch.manual_seed(0)
    plain = build()
    torch.manual_seed(0)
    return plain, shard(build())


def assert_same_gradients(plain, model, **tolerances):
    want = {name: param.grad for name, param in plain.named_parameters()}
    found = {name: p.grad if p.grad is None else whole(p.grad) for name, p in model.named_parameters()}
    torch.testing.assert_close(found, want, **tolerances)


def plain_step(plain, everyone):
    plain.zero_grad()
    rows = torch.cat([rows for own in everyone for rows in own])
    (loss := summed_loss(plain)(rows)[0] / len(rows)).backward()
    return loss.detach()


def assert_exact_step(plain, model, sizes, step=0, *, index=None, tolerances=None, loss_fn=None, **options):
    """Leaves both models with their gradients. `index` is that of this rank's batches."""
    everyone, tolerances = batches_for(sizes, step), tolerances or {}
    mine = everyone[dist.get_rank() if index is None else index]
    found = accumulate(model, iter(mine), loss_fn or summed_loss(model), **options)
    torch.testing.assert_close(found, plain_step(plain, everyone), **tolerances)
    assert not found.requires_grad
    assert_same_gradients(plain, model, **tolerances)


def assert_exact_steps(plain, model, sizes, steps=3, **options):
    """The batches go round the ranks."""
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.01) for each in (plain, model)]
    for step in range(steps):
        turn = step % len(sizes)
        assert_exact_step(plain, model, [*sizes[turn:], *sizes[:turn]], step, **options)
        for optimizer in optimizers:
            optimizer.step()
