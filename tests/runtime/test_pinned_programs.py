"""A few drawn programs keep their losses and their list of messages, whatever changes inside the engine.

After a change that is meant to alter the messages, run this with `REPIN=1` and read the diff.
"""

import json
import os
import random
from pathlib import Path

import pytest
import torch
from support import program
from support.models import WIDTH
from support.spy import spy

from composable_fsdp import ShardingStrategy

PINNED = Path(__file__).with_name("pinned")
OWNERS = [
    "parent",
    "replicate",
    {},
    {},
    {"prefetch": 2},
    {"strategy": ShardingStrategy.SHARD_GRAD_OP},
    {"flatten_parameters": True},
    {"weight_cache": 10_000},
]


def run_drawn_program(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    owners = [draw.choice(OWNERS) for _ in range(program.BLOCKS)]
    program.start(owners, {}, tied=draw.random() < 0.5, optimizer=draw.choice(list(program.OPTIMIZERS)))
    twins, on_time, moves = program.now.twins, [0, 0], []
    for _ in range(3):
        work = draw.choice(list(program.WORK))
        routes = [draw.choices(range(program.BLOCKS), k=draw.randint(2, 4)) for _ in range(2)]
        if draw.random() < 0.7:
            routes[1] = routes[0]
        for _ in range(4):
            with spy(twins.model) as sent:
                program.train(work, routes, on_time, clip=True, times=1)
            messages = "; ".join(f"{kind} {' + '.join(names)}" for kind, names in sent.messages)
            moves.append(f"{work}, {sent.checks} on the host: {messages}")
        program.change(draw.choice(["scale", "row", "assign", "summon"]), 0, on_time)
    with torch.no_grad():
        loss = twins.model(torch.ones(2, WIDTH).double(), range(program.BLOCKS)).value.square().mean()
    program.finish()
    return {"loss": loss.item(), "steps": moves}


@pytest.mark.slow
@pytest.mark.cpu_only("An accelerator draws other numbers.")
@pytest.mark.tuning("default", "shrunk")
def test_drawn_programs_keep_their_losses_and_messages(wire):
    with wire.fresh(2) as run:  # What the ranks have done before would shape their first plans.
        found = [run(run_drawn_program, seed)[0] for seed in range(4)]
    path = PINNED / f"{wire.tuning}.json"
    if os.environ.get("REPIN"):
        path.write_text(json.dumps(found, indent=1) + "\n")
    for ours, pinned in zip(found, json.loads(path.read_text()), strict=True):
        assert ours["loss"] == pytest.approx(pinned["loss"], rel=1e-5)
        assert ours["steps"] == pinned["steps"]
