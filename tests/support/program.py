"""The moves of the state machine, as each rank makes them."""

import contextlib
import copy
import functools
import time
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from composable_fsdp import (
    checkpoint_module,
    clip_grad_norm_,
    fully_shard,
    no_sync,
    replicate,
    summon_full_params,
)
from composable_fsdp.testing import Twins

from .hosts import hosts_of, needing_nothing
from .models import Block, batch, linear

BLOCKS = 4
TOLERANCE = {"rtol": 1e-6, "atol": 1e-6}
OPTIMIZERS = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.02, momentum=0.5, weight_decay=0.01),
    "adamw": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3, fused=True),
    "rmsprop": functools.partial(torch.optim.RMSprop, lr=0.003, eps=1e-2, foreach=True),
}
now = types.SimpleNamespace(twins=None, delay=0, cast=False, patches=contextlib.ExitStack())


class Model(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.stem, self.blocks = linear(), nn.ModuleList(Block() for _ in range(BLOCKS))
        self.scale = nn.Parameter(torch.tensor(0.9))
        if tied:
            self.blocks[3].up.weight = self.blocks[0].up.weight
        self.double()

    def forward(self, x, route, call=lambda block, x: block(x)):
        x = self.stem(x)
        for index in route:
            x = call(self.blocks[index], x)
            if self is now.twins.model:
                time.sleep(now.delay / 4)
        return types.SimpleNamespace(value=x.tanh() * self.scale)


def loss(model, route, **options):
    return model(batch().double(), route, **options).value.square().mean()


def two_at_once(model, route):
    first, second = loss(model, route), loss(model, route[::-1])
    first.backward(retain_graph=True)
    (first + second).backward()


def penalised(model, route):
    x = batch().double().requires_grad_()
    (slope,) = torch.autograd.grad(model(x, route).value.sum(), x, create_graph=True)
    (slope.square().mean() + 0.01 * model.scale.square()).backward()


def reading(model, route):
    def call(block, x):
        return x + F.linear(block.up(x).tanh(), block.down.weight)

    (loss(model, route, call=call) + 0.01 * model.stem.weight[1].square().sum()).backward()


def micro_batches(model, route):
    with no_sync(model):
        for index in route:
            loss(model, [index]).backward()
    loss(model, route).backward()


def accumulated(model, route):
    for index in range(3):
        loss(model, route[index:]).backward()


def recomputed(model, route, reentrant):
    loss(model, route, call=functools.partial(checkpoint, use_reentrant=reentrant)).backward()


WORK = {
    "plain": lambda model, route: loss(model, route).backward(),
    "two at once": two_at_once,
    "penalised": penalised,
    "reading": reading,
    "micro-batches": micro_batches,
    "recomputed": functools.partial(recomputed, reentrant=False),
    "reentrant": functools.partial(recomputed, reentrant=True),
}
MODES = {"no_grad": torch.no_grad, "inference": torch.inference_mode, "no backward": contextlib.nullcontext}


def _summon(model, block):
    with summon_full_params(model):
        block.down.weight[0] *= 0.5


def _copy_out_and_back(model, block):
    twin = copy.deepcopy(block)
    twin.down.weight.mul_(0.8)
    block.down.weight.lerp_(twin.down.weight, 0.5)


CHANGES = {
    "scale": lambda model, block: block.up.weight.mul_(0.9),
    "row": lambda model, block: block.down.weight.data[1].zero_(),
    "freeze": lambda model, block: block.requires_grad_(False),
    "thaw": lambda model, block: block.requires_grad_(True),
    "cast": lambda model, block: block.float().double(),
    "summon": _summon,
    "assign": lambda model, block: setattr(block.up.bias, "data", block.up.bias.data * 0.5),
    "copy": _copy_out_and_back,
    "reload": lambda model, block: model.load_state_dict(copy.deepcopy(model.state_dict())),
}


def start(owners, root, tied, optimizer):
    def shard(model):
        for module, owner in zip((*model.blocks, model), (*owners, root), strict=True):
            if owner == "replicate":
                replicate(module)
            elif owner != "parent":
                fully_shard(module, **owner)

    now.twins, now.cast = Twins(lambda: Model(tied), shard, OPTIMIZERS[optimizer]), False


def start_with_budget(memory, ranks_per_host, owners, root, tied, optimizer):
    now.patches.enter_context(needing_nothing())
    now.patches.enter_context(hosts_of(ranks_per_host))
    start(owners, {**root, "weight_cache": 0, "memory": memory}, tied, optimizer)
    checkpoint_module(now.twins.model, policy={Block})
    train("accumulated", [list(range(BLOCKS))] * 4, [0] * 4, False, 3)


def _be_late(delays):
    now.delay = delays[now.twins.rank]
    time.sleep(now.delay)


def accumulate(work, routes, delays):
    _be_late(delays)
    now.twins.run(lambda model, rank: {**WORK, "accumulated": accumulated}[work](model, routes[rank]))


def train(work, routes, delays, clip, times):
    for _ in range(times):
        accumulate(work, routes, delays)
        if clip:
            want = nn.utils.clip_grad_norm_(now.twins.reference.parameters(), 0.1)
            torch.testing.assert_close(clip_grad_norm_(now.twins.model, 0.1), want, **TOLERANCE)
        _be_late(delays[::-1])
        now.twins.step()
        now.twins.zero_grad()


def evaluate(mode, counts, routes, delays):
    if now.cast:  # The first forward after a cast sets the model up again, which takes all ranks.
        counts, now.cast = [count or 1 for count in counts], False

    def work(model, rank):
        with MODES[mode]():
            return [loss(model, routes[rank]).item() for _ in range(counts[rank] or mode == "no backward")]

    _be_late(delays)
    # Going back to the pool is like a collective of the user's. docs/guarantees.md rules one out between a
    # forward and its backward in the first step in which the ranks differ, and in no later one.
    world = now.twins.world_size
    if any(route != routes[0] for route in routes[:world]):
        torch.testing.assert_close(*now.twins.run(work), **TOLERANCE)
        compare()
    torch.testing.assert_close(*now.twins.run(work), **TOLERANCE)
    if len(set(counts[:world])) > 1:
        compare()  # A rank that has nothing to evaluate serves the others from inside it.


def change(name, block, delays):
    now.cast |= name == "cast"
    _be_late(delays)
    for model in now.twins:
        with torch.no_grad():
            CHANGES[name](model, model.blocks[block])


def fail(in_backward, route):
    def boom(*_):
        raise ValueError("on purpose")

    x = batch().double().requires_grad_()
    x.register_hook(boom)
    with pytest.raises(ValueError, match="on purpose"):
        options = {} if in_backward else {"call": lambda block, x: boom(block(x))}
        now.twins.model(x, [*route, 0], **options).value.sum().backward()
    now.twins.zero_grad()


def compare():
    now.twins.assert_same(**TOLERANCE)


def finish():
    with now.patches:
        if now.twins:  # not in a rank that replaces a failed one
            compare()
    now.twins = None
