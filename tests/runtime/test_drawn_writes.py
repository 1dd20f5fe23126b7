"""Drawn programs read and write one weight in every way that there is, and in any order.

Each sees the values that it sees on a plain model, or it is refused. All ranks make the same moves.
"""

import copy
import gc
import random

import pytest
import torch
import torch.distributed as dist
from support.models import by_name
from support.ranks import keeping_weights, on_ranks, on_wire
from torch import nn

from composable_fsdp import (
    MixedPrecision,
    ShardingError,
    ShardingStrategy,
    full_state_dict,
    summon_full_params,
)
from composable_fsdp.testing import whole

CAST = MixedPrecision(param_dtype=torch.float32)
OPTIONS = {
    "full": {},
    "grad_op": {"strategy": ShardingStrategy.SHARD_GRAD_OP},
    "no_shard": {"strategy": ShardingStrategy.NO_SHARD},
    "cast": {"mixed_precision": CAST},
    "no_shard_cast": {"strategy": ShardingStrategy.NO_SHARD, "mixed_precision": CAST},
    "cache": {"weight_cache": "1MiB"},
    "offload": {"cpu_offload": True},
}


class Sums(nn.Module):
    """All elements of a weight stay equal, and exact in float32."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.ones(4, 4, dtype=torch.float64)) for _ in "ab")
        self.flow = None

    def forward(self, x):
        if self.flow:
            self.flow(self)
        return x + self.a.sum() + self.b.sum()


def local_of(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor.detach()


@torch.no_grad()
def change(tensor, shift):
    """The order of two changes shows in the result."""
    tensor.mul_(-1).add_(shift)


class Program:
    def __init__(self, index, options, *, is_sharded):
        self.model = nn.Sequential(Sums(), Sums(), Sums())
        self.is_sharded, self.is_divided = is_sharded, options.get("strategy") != ShardingStrategy.NO_SHARD
        if is_sharded:
            by_name("0", "1", "2", **options)(self.model)
        self.unit, self.key = self.model[index], f"{index}.a"
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.25)
        self.seen, self.loss, self.kept, self.kept_shard = [], None, None, None
        self.kept_lags = False
        """A kept weight shows a write to a local shard only from the next forward on."""
        self.shard_lags = False
        """The local shard of a divided weight shows an edit only from the next backward on, at the latest."""

    def run(self, moves):
        for move in moves:
            getattr(self, move)()
        self.backward()
        self.forward()
        self.backward()
        self.save()
        return self.seen

    def _see(self, tensor):
        self.seen.append(tensor.detach().mean().item())

    def _call(self, flow, *, is_recorded):
        self.unit.flow = flow
        with torch.set_grad_enabled(is_recorded):
            self._see(output := self.model(torch.zeros((), dtype=torch.float64)))
        self.unit.flow = None
        if is_recorded:
            self.loss = output if self.loss is None else self.loss + output
        self.kept_lags = False

    def _edit(self, module):
        change(module.a, 1)
        self.shard_lags |= self.is_divided and (torch.is_grad_enabled() or self.loss is not None)

    def _keep(self, module):
        self.kept = module.a

    def forward(self):
        self._call(None, is_recorded=True)

    def forward_edits(self):
        self._call(self._edit, is_recorded=True)

    def forward_keeps(self):
        self._call(self._keep, is_recorded=True)

    def evaluate(self):
        self._call(None, is_recorded=False)

    def evaluate_edits(self):
        self._call(self._edit, is_recorded=False)

    def evaluate_keeps(self):
        self._call(self._keep, is_recorded=False)

    def backward(self):
        if self.loss is not None:
            loss, self.loss = self.loss, None
            loss.backward()
            self.shard_lags = False

    def step(self):
        self.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def drop_kept(self):
        self.kept = None

    def edit_kept(self):
        if self.kept is not None:
            change(self.kept, 2)
            self.shard_lags = self.is_divided

    def read_kept(self):
        if self.kept is not None and not self.kept_lags:
            self._see(self.kept)
            dist.barrier()  # In shared memory it shows a faster rank's write to its shard at once.

    def write(self):
        change(self.unit.a, 3)

    def write_data(self):
        change(self.unit.a.data, 5)

    def write_neighbor(self):
        change(self.unit.b, 7)

    def load(self):
        self.model.load_state_dict({self.key: torch.full((4, 4), 11.0, dtype=torch.float64)}, strict=False)

    def summon(self):
        if self.is_sharded:
            with summon_full_params(self.model):
                change(self.unit.a, 13)
        else:
            change(self.unit.a, 13)

    def read(self):
        self._see(whole(self.unit.a))

    def read_neighbor(self):
        self._see(whole(self.unit.b))

    def read_in_product(self):
        with torch.no_grad():
            self._see(torch.ones(1, 4, dtype=torch.float64) @ self.unit.a @ self.unit.b)

    def read_sum(self):
        self._see(whole(self.unit.a.detach().sum()))

    def copy(self):
        self._see(whole(copy.deepcopy(self.model).get_parameter(self.key)))

    def save(self):
        state = full_state_dict(self.model, rank0_only=False) if self.is_sharded else self.model.state_dict()
        for value in state.values():
            self._see(value)

    def read_shard(self):
        self._see_shard(local_of(self.unit.a))

    def read_state(self):
        self._see_shard(local_of(self.model.state_dict()[self.key]))

    def _see_shard(self, shard):
        if not self.shard_lags:
            self._see(shard)

    def write_shard(self):
        self._write_unseen(local_of(self.unit.a))

    def write_state(self):
        self._write_unseen(local_of(self.model.state_dict()[self.key]))

    def write_neighbors_shard(self):
        change(local_of(self.unit.b), 19)

    def keep_state(self):
        self.kept_shard = local_of(self.model.state_dict()[self.key])

    def keep_shard(self):
        self.kept_shard = local_of(self.unit.a.detach())

    def write_kept_shard(self):
        if self.kept_shard is not None:
            self._write_unseen(self.kept_shard)

    def _write_unseen(self, shard):
        change(shard, 17)
        self.kept_lags = True


MOVES = [name for name in vars(Program) if not name.startswith("_") and name != "run"]
ON_SHARDS = [move for move in MOVES if move.endswith(("shard", "state"))]


def outcome(moves, index, options):
    want = Program(index, options, is_sharded=False).run(moves)
    program = Program(index, options, is_sharded=True)
    try:
        result = "right" if program.run(moves) == want else f"saw {program.seen}, and not {want}"
    except ShardingError as error:
        result = f"refused: {error}"
    except RuntimeError as error:  # load_state_dict puts every error in one of its own
        if "to_local()" not in str(error):
            raise
        result = f"refused: {error}"
    del program
    gc.collect()
    dist.all_gather_object(results := [None] * dist.get_world_size(), result)
    assert len({each.split()[0] for each in results}) == 1, (moves, results)
    return result


def drawn(generator, moves):
    moves = [*moves, "evaluate_keeps", "forward_keeps", "edit_kept", "edit_kept", "read_kept"]
    return generator.choices(moves, k=generator.randint(2, 9))


@pytest.mark.parametrize("count", [6, pytest.param(600, marks=pytest.mark.soak)])
@pytest.mark.parametrize("options", OPTIONS)
@on_ranks
def test_only_a_program_that_touches_local_shards_may_be_refused(options, count):
    generator = random.Random(options)
    with keeping_weights():
        for number in range(count):
            moves = drawn(generator, MOVES if number % 2 else [m for m in MOVES if m not in ON_SHARDS])
            result = outcome(moves, generator.randrange(3), OPTIONS[options])
            assert result == "right" or (result.startswith("refused") and {*moves} & {*ON_SHARDS}), moves


@pytest.mark.parametrize(
    "options, moves",
    [
        ("full", "evaluate_edits read_state write_shard"),
        ("full", "forward_edits backward read_shard write_state"),
        ("full", "forward_keeps backward write_shard forward edit_kept"),
        ("full", "forward_edits read_state read_shard"),
        ("full", "keep_state evaluate_keeps edit_kept step edit_kept"),
        ("full", "evaluate_keeps edit_kept write_neighbors_shard"),
        ("full", "evaluate_keeps edit_kept write_neighbors_shard read_in_product"),
        ("cache", "forward_keeps step edit_kept write_neighbors_shard evaluate"),
        ("no_shard_cast", "forward_keeps backward read_shard step edit_kept"),
        ("no_shard_cast", "evaluate_edits read read_state"),
        ("no_shard_cast", "evaluate_edits write_shard write"),
        ("no_shard_cast", "evaluate_edits write_state write_neighbor"),
        ("no_shard_cast", "evaluate_keeps write_data read_kept edit_kept read"),
        ("no_shard_cast", "load evaluate_keeps edit_kept forward"),
        ("no_shard_cast", "forward_keeps step edit_kept"),
    ],
)
@on_ranks
def test_a_program_is_right(options, moves):
    with keeping_weights():
        assert outcome(moves.split(), 0, OPTIONS[options]) == "right"


@pytest.mark.parametrize(
    "moves, error",
    [
        ("forward_edits write_state", "its shard was then changed"),
        ("keep_state evaluate_keeps write_kept_shard edit_kept", "did not yet show a change"),
        ("evaluate_keeps write_shard edit_kept", "did not yet show a change"),
        ("evaluate_keeps write_state edit_kept", "did not yet show a change"),
        ("evaluate_keeps keep_shard edit_kept write_kept_shard", "did not yet show a change"),
        ("keep_shard forward_edits write_kept_shard", "its shard was then changed"),
    ],
)
@on_wire
def test_a_program_is_refused(moves, error):
    with keeping_weights():
        assert error in outcome(moves.split(), 0, {})
