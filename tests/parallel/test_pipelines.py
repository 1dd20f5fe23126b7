"""Sharded stages under torch's schedules, against one plain process."""

import signal
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from support.adapter import sharded
from support.device import here
from support.models import Block
from support.parallel import batch_of, grid, parallelize
from support.ranks import on_ranks, on_wire
from support.spy import spy
from torch import nn
from torch.distributed import pipelining
from torch.testing import assert_close

from composable_fsdp import (
    CheckpointError,
    CheckpointManager,
    MixedPrecision,
    ShardingError,
    checkpoint_module,
    clip_grad_norm_,
    fully_shard,
    iter_full_state,
    join,
    load_checkpoint,
    replicate,
    save_checkpoint,
)
from composable_fsdp.integrations.pipelining import PipelineStage
from composable_fsdp.testing import whole

ROWS, MICROBATCHES, DEPTH = 8, 4, 4
IN_A_V = pytest.param(
    "ScheduleZBVZeroBubble",
    marks=pytest.mark.skipif(torch.__version__ < "2.10", reason="A rank sends to itself, which gloo can't."),
)


def layers(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(OrderedDict((f"block{index}", Block(hidden=8)) for index in range(DEPTH)))


def squared_error(output, target):
    return (output - target).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def stage_of(part, number, count, mesh, kind=PipelineStage):
    stage = kind(part, number, count, here(), group=mesh["pp"].get_group())
    # gloo aborts at torch's greeting: in 2.9 it has the wrong size, and in a V a rank sends it to itself.
    if torch.__version__ < "2.13":
        stage._get_init_p2p_neighbors_ops = list
    return stage


def by_blocks(part, **options):
    return fully_shard(part, policy={Block}, **options)


class Pipeline:
    """This rank's stages of two ranks' pipeline, and the whole model in one process."""

    def __init__(self, name="Schedule1F1B", prepare=by_blocks, stage_type=PipelineStage, seed=0, **options):
        mesh, kind = grid(pp=2, dp=2), getattr(pipelining, name)
        several = issubclass(kind, pipelining.schedules.PipelineScheduleMulti)
        place, self.index = mesh["pp"].get_local_rank(), mesh["dp"].get_local_rank()
        self.numbers = [place, 3 - place if "ZBV" in name else place + 2] if several else [place]
        count, model = 2 * len(self.numbers), layers(seed)
        self.parts = nn.ModuleList(model[n * DEPTH // count : (n + 1) * DEPTH // count] for n in self.numbers)
        for part in self.parts:
            prepare(part, mesh=mesh["dp"], **options)
        self.stages = stages = [
            stage_of(part, number, count, mesh, stage_type)
            for part, number in zip(self.parts, self.numbers, strict=True)
        ]
        self.schedule = kind(stages if several else stages[0], MICROBATCHES, loss_fn=squared_error)
        self.is_last, self.reference = count - 1 in self.numbers, layers(seed)
        self.optimizers = sgd(self.reference), sgd(self.parts)

    def backward(self, step=0):
        for model in (self.reference, self.parts):
            model.zero_grad()
        for index in range(2):
            (self.reference(batch_of(index, step, ROWS)).square().mean() / 2).backward()
        inputs = [batch_of(self.index, step, ROWS)] * (0 in self.numbers)
        target = torch.zeros(ROWS, 6) if self.is_last else None
        self.schedule.step(*inputs, target=target)

    def train(self, steps=3):
        for step in range(steps):
            self.backward(step)
            for optimizer in self.optimizers:
                optimizer.step()
        self.assert_same(self.reference)

    def assert_same(self, reference):
        for name, param in (item for part in self.parts for item in part.named_parameters()):
            assert_close(whole(param), reference.get_parameter(name).detach())


@pytest.mark.parametrize(
    "name",
    [
        "ScheduleGPipe",
        "Schedule1F1B",
        "ScheduleInterleaved1F1B",
        "ScheduleLoopedBFS",
        "ScheduleInterleavedZeroBubble",
        IN_A_V,
    ],
)
@on_ranks(world=4)
def test_each_schedule_trains_as_in_one_process(name):
    Pipeline(name).train()


INTERFACES = {"ours": by_blocks, "adapter": sharded}


@pytest.mark.parametrize("name", ["ScheduleInterleavedZeroBubble", IN_A_V])
@pytest.mark.parametrize("interface", INTERFACES)
@on_ranks(world=4)
def test_zero_bubble_schedules_under_torchs_own_stage(interface, name):
    Pipeline(name, INTERFACES[interface], pipelining.PipelineStage).train(2)


@on_wire(world=4)
def test_a_zero_bubble_schedule_with_the_adapter_under_our_stage():
    Pipeline("ScheduleInterleavedZeroBubble", sharded).train(2)


@pytest.mark.parametrize("name", ["ScheduleGPipe", "Schedule1F1B", "ScheduleInterleaved1F1B"])
@on_wire(world=4)
def test_a_step_gathers_and_reduces_each_unit_once(name):
    pipeline = Pipeline(name, flatten_parameters=True)
    for _ in range(5):  # The first, in which torch finds the shapes, is then out of the plan.
        pipeline.backward()
    with spy(pipeline.parts) as sent:
        pipeline.backward()
    assert len(sent.units("gather")) == len(sent.units("reduce")) == DEPTH // 2


WAYS = {
    "replicated": {"prepare": replicate},
    "recomputed": {
        "prepare": lambda part, mesh: fully_shard(checkpoint_module(part, policy={Block}), mesh=mesh)
    },
    "precision": {
        "mixed_precision": MixedPrecision(torch.float64, output_dtype=torch.float32),
        "prepare": fully_shard,
    },
    "offload": {"cpu_offload": True},
    "cache": {"weight_cache": "1MiB"},
    "budget": {"memory": "auto"},
    "torch's stage": {"stage_type": pipelining.PipelineStage},
    "adapter": {"prepare": sharded},
    "adapter and torch's stage": {"prepare": sharded, "stage_type": pipelining.PipelineStage},
}


@pytest.mark.transports("collectives", "simulated")
@pytest.mark.parametrize("way", WAYS)
@on_ranks(world=4)
def test_with_other_features(way):
    Pipeline(**WAYS[way]).train()


@on_ranks(world=4)
def test_stages_with_tensor_parallelism():
    mesh, reference = grid(pp=2, dp=1, tp=2), layers()
    place = mesh["pp"].get_local_rank()
    part = parallelize(layers()[2 * place : 2 * place + 2], mesh["tp"])
    fully_shard(part, policy={Block}, mesh=mesh["dp"])
    stage = stage_of(part, place, 2, mesh)
    schedule = pipelining.Schedule1F1B(stage, MICROBATCHES, loss_fn=squared_error)
    reference(batch_of(0, rows=ROWS)).square().mean().backward()
    schedule.step(target=torch.zeros(ROWS, 6)) if place else schedule.step(batch_of(0, rows=ROWS))
    assert_close(clip_grad_norm_(part, 0.1), nn.utils.clip_grad_norm_(reference.parameters(), 0.1))
    for name, param in part.named_parameters():
        assert_close(whole(param.grad), reference.get_parameter(name).grad)


@pytest.mark.parametrize(
    ("name", "interface", "stage_type"),
    [
        ("ScheduleInterleaved1F1B", "ours", PipelineStage),
        ("Schedule1F1B", "ours", pipelining.PipelineStage),
        ("ScheduleInterleaved1F1B", "adapter", pipelining.PipelineStage),
    ],
    ids=["our stage", "torch's stage", "adapter"],
)
@on_ranks(world=4)
def test_the_norm_spans_all_stages(name, interface, stage_type):
    pipeline = Pipeline(name, INTERFACES[interface], stage_type)
    pipeline.backward()
    want = nn.utils.clip_grad_norm_(pipeline.reference.parameters(), 0.1)
    assert_close(clip_grad_norm_(pipeline.parts, 0.1), want)
    if len(pipeline.parts) > 1:
        with pytest.raises(ShardingError, match="2 of the pipeline's 4 stages"):
            clip_grad_norm_(pipeline.parts[0], 0.1)


@on_wire(world=4)
def test_a_module_with_a_stages_layers_stands_for_the_stage():
    pipeline = Pipeline()
    pipeline.backward()
    want = nn.utils.clip_grad_norm_(pipeline.reference.parameters(), 0.1)
    assert_close(clip_grad_norm_(nn.Sequential(*pipeline.parts[0]), 0.1), want)


@on_wire(world=4)
def test_a_stage_that_is_given_another_module_marks_it_at_its_first_step():
    pipeline = Pipeline(stage_type=pipelining.PipelineStage)
    place, (stage,) = pipeline.numbers[0], pipeline.stages
    stage.submod = by_blocks(layers()[2 * place : 2 * place + 2], mesh=grid(pp=2, dp=2)["dp"])
    pipeline.backward()
    want = nn.utils.clip_grad_norm_(pipeline.reference.parameters(), 0.1)
    assert_close(clip_grad_norm_(stage.submod, 0.1), want)


def scaler_at(scale):
    scaler = torch.amp.GradScaler(here().type, init_scale=scale)
    scaler.scale(torch.ones((), device=here()))
    return scaler


@pytest.mark.parametrize("way", ["replicated", "adapter and torch's stage"])
@on_ranks(world=4)
def test_an_overflow_in_one_stage_makes_all_skip_the_step(way):
    pipeline, scaler = Pipeline(**WAYS[way]), scaler_at(2.0)
    for overflows in (True, False):
        pipeline.backward()
        if overflows and pipeline.is_last:
            next(pipeline.parts.parameters()).grad.fill_(torch.inf)
        scaler.step(pipeline.optimizers[1])
        scaler.update()
        if not overflows:
            pipeline.optimizers[0].step()
        assert scaler.get_scale() == 1
        pipeline.assert_same(pipeline.reference)


@on_wire(world=4)
def test_scalers_that_would_part_the_stages_are_refused():
    pipeline = Pipeline("ScheduleInterleaved1F1B")
    pipeline.backward()
    with pytest.raises(ShardingError, match="optimizers of 2 of the pipeline's 4 stages"):
        scaler_at(1.0).step(sgd(pipeline.parts[0]))
    with pytest.raises(ShardingError, match=r"have the scales \(1.0, 2.0\)"):
        scaler_at(1.0 + pipeline.is_last).step(pipeline.optimizers[1])
    pipeline.assert_same(pipeline.reference)


def save_a_pipeline(path):
    pipeline = Pipeline("ScheduleInterleaved1F1B")
    pipeline.train(2)
    with pytest.raises(CheckpointError, match="2 of the pipeline's 4 stages"):
        save_checkpoint(path, pipeline.parts[0])
    save_checkpoint(path, pipeline.parts, pipeline.optimizers[1], extra={"step": 2})
    momenta = [state["momentum_buffer"] for state in pipeline.optimizers[0].state.values()]
    return pipeline.reference.state_dict(), momenta


def resume_a_pipeline(path, state, name):
    pipeline = Pipeline(name, seed=1)
    load_checkpoint(
        path,
        pipeline.parts if len(pipeline.parts) > 1 else pipeline.parts[0],
        pipeline.optimizers[1],
        restore_rng=False,
    )
    load_checkpoint(path, pipeline.reference, pipeline.optimizers[0], restore_rng=False)
    assert_close(pipeline.reference.state_dict(), state)
    pipeline.train(1)


@pytest.mark.filterwarnings("ignore:.*world size")
def test_a_pipelines_checkpoint_is_the_whole_models(ranks, tmp_path):
    state, momenta = ranks(save_a_pipeline, tmp_path / "run", world=4)[0]
    model = layers(1)
    optimizer = sgd(model)
    assert load_checkpoint(tmp_path / "run", model, optimizer, restore_rng=False).extra == {"step": 2}
    assert_close(model.state_dict(), state)
    assert_close([optimizer.state[param]["momentum_buffer"] for param in model.parameters()], momenta)
    save_checkpoint(tmp_path / "plain", model, optimizer)
    for path, name in (("run", "Schedule1F1B"), ("plain", "ScheduleInterleaved1F1B")):
        ranks(resume_a_pipeline, tmp_path / path, state, name, world=4)


@on_wire(world=4)
def test_a_manager_saves_resumes_and_stops_a_whole_pipeline(tmp_path):
    first, second = Pipeline("Schedule1F1B"), Pipeline("Schedule1F1B", seed=1)
    with CheckpointManager(tmp_path, first.parts, first.optimizers[1], keep=1) as manager:
        for step in (1, 2):
            first.train(1)
            if (step, dist.get_rank()) == (2, 3):
                signal.raise_signal(signal.SIGUSR1)
            assert manager.stop_requested() == (step == 2)
            manager.save(step)
    assert CheckpointManager(tmp_path, second.parts, second.optimizers[1]).resume().step == 2
    assert_close(*(dict(iter_full_state(each.parts[0])) for each in (first, second)))
    assert manager.steps() == [2]


@on_wire(world=4)
def test_stages_with_the_same_names_need_folders_of_their_own(tmp_path):
    mesh = grid(pp=2, dp=2)
    place = mesh["pp"].get_local_rank()
    part = fully_shard(nn.Sequential(*layers()[2 * place : 2 * place + 2]), mesh=mesh["dp"])
    stage_of(part, place, 2, mesh)
    with pytest.raises(CheckpointError, match="Several stages of the pipeline have"):
        save_checkpoint(tmp_path / "run", part)
    dist.barrier()
    assert not (tmp_path / "run").exists()
    save_checkpoint(tmp_path / str(place), part)
    load_checkpoint(tmp_path / str(place), part)
    with pytest.raises(ShardingError, match="join can't follow a pipeline"), join(part):
        pass
