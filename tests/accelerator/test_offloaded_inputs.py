"""`checkpoint_module(offload=True)`: what moves, when, and that no bit changes."""

import copy
import functools
import gc
import inspect
import itertools
import pickle
import weakref
from unittest import mock

import pytest
import torch
from integrations.launch import allow_the_compilers_warnings
from support import accelerator
from support.adapter import by_blocks
from support.device import here, host_waits, on_current_device, peak_bytes
from support.hosts import needing_nothing
from support.models import WIDTH, Block, Flow, Stack, batch, by_block, linear, loss_of
from support.parallel import grid
from support.ranks import on_accelerators, on_ranks, on_simulator
from support.spy import runtime_of
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from composable_fsdp import MixedPrecision, ShardingError, accumulate, checkpoint_module, fully_shard
from composable_fsdp._recompute import host_copy, inputs
from composable_fsdp._runtime.memory.choice import Option, Use, choose
from composable_fsdp.testing import Twins, whole

DEPTH, ROWS = 4, 512
INPUT = 4 * ROWS * WIDTH
Deep = functools.partial(Stack, DEPTH)


def offloading(shard=None, policy=frozenset({Block}), **options):
    shard = shard or by_block()
    return lambda model: shard(checkpoint_module(model, policy=set(policy), **{"offload": True, **options}))


def moved(work):
    """The sizes of the storages that `work()` sends to the host."""
    inputs._forwards.on_device.clear()  # An earlier test may have left a graph.
    sizes, start = [], host_copy.HostCopy.start_download
    with mock.patch.object(
        host_copy.HostCopy, "start_download", lambda it: (sizes.append(it.size), start(it))
    ):
        work()
    return sizes


def once(model, rows=ROWS):
    loss_of(model(batch(rows))).backward()


def assert_same_bits(build, work=once, *, moves, shard=None, **options):
    """Two steps with offload and two without. `moves` is the number of storages that leave in a step."""

    def train(offload):
        torch.manual_seed(0)
        model = offloading(shard, offload=offload, **options)(build())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(2):
            torch.manual_seed(10 * step + torch.distributed.get_rank())
            count = len(moved(lambda: work(model)))
            assert count == (moves if offload and here().type != "cpu" else 0)
            optimizer.step()
            optimizer.zero_grad()
        return [whole(param) for param in model.parameters()]

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def held():
    torch.get_device_module(here()).synchronize(here())
    return torch.get_device_module(here()).memory_allocated(here())


# Programs


def micro_batches(model):
    for rows in (3, 8):
        once(model, rows)


def two_forwards(model):
    (loss_of(model(batch())) + loss_of(model(batch(5)))).backward()


def first_in_first_out(model):
    for loss in [loss_of(model(batch())) for _ in range(2)]:
        loss.backward()


def retained(model):
    loss = loss_of(model(batch()))
    loss.backward(retain_graph=True)
    loss.backward()


def gradient_penalty(model):
    x = batch().requires_grad_()
    (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    loss_of(grad).backward()


def under_autocast(model):
    with torch.autocast(here().type, torch.bfloat16):
        output = model(batch())
    loss_of(output).backward()


def under_the_users_hooks(model):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: [x.detach()], lambda box: box[0]):
        output = model(batch())
    loss_of(output).backward()


@pytest.mark.parametrize(
    ("work", "moves"),
    [
        (micro_batches, 2 * (DEPTH - 1)),
        (two_forwards, 2 * DEPTH - 1),
        (first_in_first_out, 2 * DEPTH - 1),
        (retained, DEPTH - 1),
        (gradient_penalty, DEPTH - 1),
        (under_autocast, DEPTH - 1),
        (under_the_users_hooks, DEPTH - 1),
    ],
)
@on_accelerators
def test_a_program_gives_the_same_bits(work, moves):
    assert_same_bits(Deep, work, moves=moves)


@pytest.mark.transports("collectives", "simulated")
@on_ranks
def test_it_trains_as_one_process_and_moves_nothing_on_a_cpu():
    twins = Twins(Deep, offloading())
    sizes = moved(lambda: twins.train(lambda model, rank: once(model), steps=2))
    assert sizes == ([] if here().type == "cpu" else [INPUT] * 2 * (DEPTH - 1))


SHARDS = {
    "mixed precision": lambda: by_block(mixed_precision=MixedPrecision(param_dtype=torch.bfloat16)),
    "cpu_offload": lambda: by_block(cpu_offload=True),
    "adapter": by_blocks,
    "one unit": lambda: fully_shard,
    "not sharded": lambda: lambda model: model,
}


@pytest.mark.parametrize("shard", SHARDS)
@on_accelerators
def test_it_works_with_other_options(shard):
    on_current_device(lambda: assert_same_bits(Deep, moves=DEPTH - 1, shard=SHARDS[shard]()))


@on_accelerators
def test_selective_recomputation_keeps_its_results_on_the_device():
    keep = functools.partial(
        create_selective_checkpoint_contexts, lambda _, op, *__, **___: "addmm" in str(op)
    )
    assert_same_bits(Deep, moves=DEPTH - 1, context_fn=keep)


@on_accelerators
def test_only_the_outer_of_nested_recomputations_offloads():
    def build():
        model = nn.Sequential(linear(), *(nn.Sequential(Block(), Block()) for _ in range(3)))
        for pair in model[1:]:
            checkpoint_module(pair[1], offload=True)
        return model

    def pairs(model):
        return by_block()(checkpoint_module(model, policy=lambda module: module in model[1:], offload=True))

    twins = Twins(build, pairs)
    twins.train(lambda model, rank: once(model), steps=1)
    assert moved(lambda: once(twins.model)) == [INPUT] * 2
    inside_torchs = lambda model: loss_of(checkpoint(model, batch(), use_reentrant=False)).backward()  # noqa: E731
    assert_same_bits(Deep, inside_torchs, moves=0)


# Inputs


class Attending(Block):
    def forward(self, pair, *, mask, memory, scale):
        x, (y, _) = pair
        return super().forward(x * mask + y * memory) * scale


def attend(self, x):
    x, memory, mask = self.stem(x), self.stem(x[:1]) + 1, (x > 0).float()
    for block in self.blocks:
        x = block((x, (x[:1] * 2, None)), mask=mask, memory=memory, scale=0.5)
    return x


@on_accelerators
def test_tuples_are_opened_and_what_the_blocks_share_stays():
    def build():
        return Flow(attend, stem=linear(), blocks=nn.ModuleList(Attending() for _ in range(DEPTH)))

    assert_same_bits(build, moves=2 * (DEPTH - 1))
    model = offloading()(build())
    assert moved(lambda: once(model)) == [INPUT, 4 * WIDTH] * (DEPTH - 1)


class Overlapping(Block):
    def forward(self, x, *, same, wide, bits):
        self.seen.append([(t.shape, t.stride(), t.storage_offset(), t.dtype) for t in (x, same, wide, bits)])
        assert x.untyped_storage().data_ptr() == wide.untyped_storage().data_ptr()
        return super().forward((nn.functional.dropout(x) * same + wide + (bits > 0)).tanh())


def through_views(self, x):
    for block in self.blocks:
        x = torch.cat([x, x]).T.contiguous().T
        x = block(
            x[1::2], same=x[1::2], wide=x[2:3].expand(len(x) // 2, -1), bits=x.detach()[::2].view(torch.int32)
        )
    return x


@on_accelerators
def test_views_of_one_storage_move_once_and_come_back_as_they_were():
    seen = []

    def build():
        return Flow(through_views, blocks=nn.ModuleList(Overlapping() for _ in range(DEPTH)))

    with (
        mock.patch.object(Overlapping, "seen", seen, create=True),
        mock.patch.object(host_copy, "_PIECE_BYTES", 5000),
    ):
        assert_same_bits(build, moves=DEPTH - 1)
    assert len(seen) == 8 * DEPTH and all(each == seen[0] for each in seen)


@on_accelerators
def test_a_dtensor_moves_its_local_part():
    mesh = grid(dp=1, tp=2)

    def build():
        model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(DEPTH)))
        for block in model:
            parallelize_module(block[0], mesh["tp"], SequenceParallel(sequence_dim=0))
        return Flow(
            lambda self, x: self.blocks(DTensor.from_local(x, mesh["tp"], [Shard(0)])).to_local(),
            blocks=model,
        )

    def is_block(module):
        return isinstance(module, nn.Sequential) and len(module) == 2

    def train(offload):
        torch.manual_seed(0)
        model = fully_shard(checkpoint_module(build(), policy=is_block, offload=offload), mesh=mesh["dp"])
        torch.manual_seed(torch.distributed.get_rank())
        # The first input is the caller's, and the last is needed at once.
        assert moved(lambda: once(model)) == [INPUT] * (DEPTH - 2) * offload
        return [whole(param.grad) for param in model.parameters()]

    torch.testing.assert_close(
        on_current_device(train, True), on_current_device(train, False), rtol=0, atol=0
    )


@pytest.mark.parametrize("dropped", [False, True])
@on_accelerators
def test_an_input_that_is_modified_in_place_is_an_error(dropped):
    def flow(self, x):
        kept = self.stem(x)
        x = self.blocks[0](kept)
        kept.mul_(2)
        if dropped:
            del kept
        return self.blocks[1](x)

    model = checkpoint_module(
        Flow(flow, stem=linear(), blocks=nn.ModuleList([Block(), Block()])), policy={Block}, offload=True
    )
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation: an input of blocks\.0"):
        once(model)
    assert len(moved(lambda: model(batch()))) == dropped


# Memory and order


@on_accelerators
def test_memory_is_flat_in_depth_and_the_host_never_waits():
    def peak(depth, offload):
        model, x = offloading(offload=offload)(Stack(depth)), batch(ROWS)
        for _ in range(4):
            loss_of(model(x)).backward()
        assert host_waits(lambda: loss_of(model(x)).backward()) == 0
        return peak_bytes(lambda: loss_of(model(x)).backward())

    assert peak(8, False) > peak(4, False) + 3.5 * INPUT
    assert peak(8, True) < peak(4, True) + 0.5 * INPUT


@on_simulator
def test_each_copy_runs_beside_a_blocks_computation():
    model, x = offloading(lambda model: model)(Deep()), batch()
    with accelerator.trace() as found:
        loss_of(model(x)).backward()
    copies = [*found.named("download"), *found.named("upload")]
    assert len(copies) == 2 * (DEPTH - 1)
    assert all(sum(copy.overlaps(product) for product in found.named("mm")) >= 2 for copy in copies)


@on_accelerators
def test_a_forward_on_a_stream_of_its_own_has_no_race():
    def work(model):
        x, home, side = batch(), torch.accelerator.current_stream(here()), torch.Stream(here())
        side.wait_stream(home)
        with side:
            loss_of(model(x)).backward()
        home.wait_stream(side)

    assert_same_bits(Deep, work, moves=DEPTH - 1)


def fail(*_):
    raise ValueError("on purpose")


@pytest.mark.parametrize("ending", ["no backward", "forward raises", "backward raises", "retained"])
@on_accelerators
def test_nothing_outlives_its_graph(ending):
    model, x, copies = offloading(lambda model: model)(Deep().requires_grad_(False)), batch(ROWS), []
    start = host_copy.HostCopy.start_download
    x.requires_grad_()

    def run():
        if ending == "forward raises":
            model.blocks[2].up.register_forward_hook(fail)
        if ending == "backward raises":
            model.blocks[1].register_forward_hook(lambda _, args, output: output.register_hook(fail) and None)
        loss = loss_of(model(x))
        assert held() < before + 2.5 * INPUT
        if ending != "no backward":
            torch.autograd.grad(loss, x, retain_graph=True)
            once(linear(), 1)  # The device's thread may still hold that backward's last task.
            assert held() < before + 2.5 * INPUT

    gc.collect()
    gc.disable()
    before = held()
    try:
        with mock.patch.object(
            host_copy.HostCopy, "start_download", lambda it: (copies.append(weakref.ref(it)), start(it))
        ):
            if "raises" in ending:
                with pytest.raises(ValueError, match="on purpose"):
                    run()
            else:
                run()
        once(linear().requires_grad_(), 1)  # The engine drops the tasks that a failed backward has left.
        assert copies and not any(ref() for ref in copies) and held() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("failing", ["start_download", "start_upload"])
@on_accelerators
def test_accumulate_repeats_a_step_whose_copy_finds_no_memory(failing):
    def gradients(offload):
        torch.manual_seed(0)
        model, calls = offloading(offload=offload)(Deep()), itertools.count()
        batches = [batch(8) + index for index in range(1 + torch.distributed.get_rank())]
        start = getattr(host_copy.HostCopy, failing)

        def fail_once(it):
            if next(calls) == 1 and torch.distributed.get_rank() == 1:
                raise torch.OutOfMemoryError("on purpose")
            start(it)

        with mock.patch.object(host_copy.HostCopy, failing, fail_once):
            accumulate(
                model, batches, lambda x: (model(x).square().sum(), len(x)), split=lambda x: x.chunk(2)
            )
        assert (next(calls) > DEPTH) == offload
        return [whole(param.grad) for param in model.parameters()]

    torch.testing.assert_close(gradients(True), gradients(False))


# With a budget


def test_inputs_come_first_and_activations_need_them():
    options = [
        Option(Use.WEIGHTS, 0, 10, saves=5),
        *(Option(Use.INPUTS, name, 8) for name in "ab"),
        *(Option(Use.ACTIVATIONS, name, 1) for name in "ab"),
    ]
    choice = choose(options, 12, waits=True)
    assert choice.by_use() == {Use.INPUTS: 8, Use.ACTIVATIONS: 1}
    assert choice.subjects(Use.INPUTS) == choice.subjects(Use.ACTIVATIONS)


@pytest.mark.parametrize(("room", "moves"), [(0.5, DEPTH - 1), (2.2, DEPTH - 3), (1000, 0)])
@on_accelerators
def test_a_budget_offloads_only_what_does_not_fit(room, moves):
    with needing_nothing():
        twins = Twins(Deep, offloading(by_block(memory=int(room * INPUT))))
        twins.train(lambda model, rank: once(model), steps=4)
        assert len(moved(lambda: once(twins.model))) == moves
        # A longer batch is measured first, with nothing kept.
        assert len(moved(lambda: once(twins.model, 2 * ROWS))) == DEPTH - 1


@on_accelerators
def test_a_budget_that_keeps_some_inputs_is_not_exceeded():
    def run(memory):
        model = offloading(by_block(memory=memory))(Stack(8))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step():
            once(model)
            optimizer.step()
            optimizer.zero_grad()

        for _ in range(4):
            step()
        sizes, before = [], held()
        peak = before + peak_bytes(lambda: sizes.extend(moved(step)))
        return runtime_of(model).executor.cache.measurement.need, peak, len(sizes)

    memory = run("1GiB")[0] + int(3.5 * INPUT)
    gc.collect()
    _, peak, moves = run(memory)
    assert peak <= memory and moves == 7 - 3


# The compiler, and the call itself


@pytest.mark.skipif(torch.__version__ < "2.13", reason="It can't trace checkpoint_module.")
@pytest.mark.parametrize("each_block", [True, False])
@on_accelerators
def test_compiled_blocks_offload_and_share_one_graph(each_block):
    from torch._dynamo.testing import CompileCounterWithBackend

    allow_the_compilers_warnings()
    torch.compiler.reset()
    compiles = CompileCounterWithBackend("aot_eager")
    twins = Twins(Deep, offloading())
    for module in twins.model.blocks if each_block else [twins.model]:
        module.compile(backend=compiles, fullgraph=each_block)
    twins.train(lambda model, rank: once(model), steps=2)
    assert moved(lambda: once(twins.model)) == [INPUT] * (DEPTH - 1)
    assert sum("checkpoint" in str(graph.graph) for graph in compiles.graphs) == 1


def test_copies_keep_the_option_and_the_signature():
    model = checkpoint_module(Block(), offload=True)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(twin.forward) is type(model.forward) and twin.forward.__wrapped__.__self__ is twin
        assert list(inspect.signature(twin.forward).parameters) == ["x"]


def test_a_wrong_value_is_refused_and_changes_nothing():
    model = Block()
    with pytest.raises(ShardingError, match=r"offload.*True or False"):
        checkpoint_module(model, offload="cpu")
    assert "forward" not in vars(model)
