"""Small models, and ways to shard and train them."""

import torch
from torch import nn

from composable_fsdp import fully_shard

from .device import placed

WIDTH = 6


class Block(nn.Module):
    def __init__(self, width=WIDTH, hidden=7):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(width),
            nn.Linear(width, hidden),
            nn.Linear(hidden, width),
        )

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Stack(nn.Module):
    def __init__(self, depth=3, width=WIDTH, hidden=7):
        super().__init__()
        self.stem = nn.Linear(width, width)
        self.blocks = nn.ModuleList(Block(width, hidden) for _ in range(depth))
        self.head = nn.Linear(width, width)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Flow(nn.Module):
    """Named members, called as `flow(self, *args)` says."""

    def __init__(self, flow, **members):
        super().__init__()
        self.flow = flow
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.flow(self, *args, **kwargs)


def linear(**options):
    return nn.Linear(WIDTH, WIDTH, **options)


def batch(rows=4, width=WIDTH):
    return torch.randn(rows, width)


def loss_of(output):
    return output.float().square().mean()


def backward(model, rank=0):
    loss_of(model(batch())).backward()


def by_block(**options):
    return lambda model: fully_shard(model, policy={Block}, **{**placed(model), **options})


def by_name(*names, **options):
    """Shards the named submodules by hand, and then the root."""

    def shard(model):
        for name in (*names, ""):
            fully_shard(model.get_submodule(name), **{**placed(model), **options})
        return model

    return shard
