"""What every XLA device runs. Devices are threads that share the host's generator, so it is not used."""

import copy
import functools
import os
import re
import threading
import time
import types
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torch_xla
import torch_xla.debug.metrics as metrics
import torch_xla.runtime as xr
from support.models import Block, Stack, loss_of
from support.spy import runtime_of
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import composable_fsdp as fsdp
from composable_fsdp import (
    MixedPrecision,
    ShardingError,
    ShardingStrategy,
    distribute_optimizer,
    fully_shard,
    replicate,
)
from composable_fsdp._layout import Layout
from composable_fsdp._transport.storage import BucketSpec
from composable_fsdp._xla import comm as xla_comm
from composable_fsdp._xla import transport as xla

_one_at_a_time = threading.Lock()
everyone = threading.Barrier(int(os.environ.get("CPU_NUM_DEVICES", 1)))


def build(depth=3):
    model, generator = Stack(depth), torch.Generator().manual_seed(0)
    model.head.weight = model.stem.weight
    for param in model.parameters():
        param.data = torch.randn(param.shape, generator=generator) / 3
    return model


def inputs(step, rank):
    return torch.randn(4, 6, generator=torch.Generator().manual_seed(100 * step + rank))


def by_block(model, **options):
    return fully_shard(model, policy={Block}, device_id=torch_xla.device(), **options)


def plain_step(model, step):
    world = xr.world_size()
    (sum(loss_of(model(inputs(step, rank))) for rank in range(world)) / world).backward()


def device_step(model, step):
    loss_of(model(inputs(step, xr.global_ordinal()).to(torch_xla.device()))).backward()


def assert_same(model, reference, tolerance=1e-5):
    got = fsdp.full_state_dict(model, rank0_only=False)
    torch.testing.assert_close(dict(got), dict(reference.state_dict()), rtol=tolerance, atol=tolerance)


def train(shard, steps=2, tolerance=1e-5, work=lambda model, backward, step: backward(model, step)):
    reference, model = build(), build()
    shard(model)
    for twin, backward in ((reference, plain_step), (model, device_step)):
        optimizer = torch.optim.SGD(twin.parameters(), lr=0.1, weight_decay=0.01)
        for step in range(steps):
            work(twin, backward, step)
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync()
    assert_same(model, reference, tolerance)
    return model, reference


def check_zero3_by_policy_pads_shards_and_keeps_ties():
    model, _ = train(by_block)
    assert model.head.weight is model.stem.weight and model.stem.weight.device.type == "xla"
    handles = fully_shard.state(model)._handles
    assert {bucket.spec.layout.shard_numel % 128 for handle in handles for bucket in handle.own} == {0}


def check_accumulate_takes_as_many_batches_of_any_counts():
    reference, model, rank = build(1), by_block(build(1)), xr.global_ordinal()
    counts = [1 + each for each in range(xr.world_size())]
    batches = [inputs(step, rank).to(torch_xla.device()) for step in range(2)]
    fsdp.accumulate(model, batches, lambda x: (model(x).square().sum(), counts[rank]))
    rows = torch.cat([inputs(step, each) for step in range(2) for each in range(len(counts))])
    (reference(rows).square().sum() / (2 * sum(counts))).backward()
    for twin in (reference, model):
        torch.optim.SGD(twin.parameters(), lr=0.01).step()
    torch_xla.sync()
    assert_same(model, reference)
    with pytest.raises(ShardingError, match="On XLA all ranks must give accumulate equally many"):
        fsdp.accumulate(model, batches[: 1 + rank % 2], lambda x: (model(x).sum(), 1))


def check_strategies_by_hand_beside_replicate():
    def shard(model):
        device = torch_xla.device()
        replicate(model.blocks[0], device_id=device)
        fully_shard(model.blocks[1], device_id=device, strategy=ShardingStrategy.SHARD_GRAD_OP)
        fully_shard(model.blocks[2].up, device_id=device, strategy=ShardingStrategy.NO_SHARD)
        fully_shard(model.blocks[2], device_id=device, flatten_parameters=True, shard_size_multiple=4)
        fully_shard(model.stem, device_id=device)
        fully_shard(model, device_id=device, sync_module_states=True)

    train(shard)


def check_edits_in_forward_reach_a_tied_unit_and_the_shards():
    def in_place(weight):
        with torch.no_grad():
            weight.clamp_(-0.3, 0.3)

    def assigned(weight):
        weight.data = weight.data.clamp(-0.3, 0.3)

    def shard(model):
        fully_shard(model.stem, device_id=torch_xla.device())
        fully_shard(model, device_id=torch_xla.device())

    def replicate_with_casts(model):
        precision = MixedPrecision(param_dtype=torch.bfloat16)
        replicate(model, device_id=torch_xla.device(), mixed_precision=precision)

    def through_data(weight):
        weight.data.clamp_(-0.3, 0.3)

    def uncounted(weight):
        weight[1].data.zero_()

    for edit in (in_place, through_data, uncounted, assigned):

        def work(model, backward, step, edit=edit):
            def hook(module, args):
                if not seen:  # The plain model runs a forward for each rank.
                    seen.append(edit(module.weight))

            seen = []
            with model.stem.register_forward_pre_hook(hook):
                backward(model, step)

        train(shard, work=work)
        if edit in (uncounted, assigned):
            with pytest.raises(ShardingError, match="only a cast copy"):
                train(replicate_with_casts, work=work)


def check_a_weight_that_is_kept_follows_the_steps():
    def cache_a_view(model, backward, step):
        def hook(layer, args, output):
            layer.view = vars(layer).get("view", layer.weight.detach().t())
            return output + args[0] @ layer.view

        with model.blocks[0].up.register_forward_hook(hook):
            backward(model, step)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A tensor or an autograd graph still refers")
        model, reference = train(by_block, steps=3, work=cache_a_view)
    torch.testing.assert_close(model.blocks[0].up.view.cpu(), reference.blocks[0].up.view)
    assert len(runtime_of(model).residents.kept) == 1
    del model.blocks[0].up.view
    assert not runtime_of(model).residents.any_aliased()


def check_one_rank_alone_may_keep_a_weight():
    def keep(model, backward, step):
        def hook(layer, args):
            if xr.global_ordinal() == 0:
                layer.seen = [layer.weight]

        with model.blocks[0].up.register_forward_pre_hook(hook):
            backward(model, step)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "A tensor or an autograd graph still refers")
        model, _ = train(by_block, steps=3, work=keep)
    vars(model.blocks[0].up).pop("seen", None)


def check_a_forward_leaves_no_alias_of_its_weights():
    model = by_block(build())
    loss = loss_of(model(inputs(0, 0).to(torch_xla.device())))
    assert not runtime_of(model).residents.any_aliased()
    loss.backward()
    torch_xla.sync()


def check_hybrid_groups():
    mesh = DeviceMesh("xla", torch.arange(xr.world_size()).view(2, -1), mesh_dim_names=("replicate", "shard"))
    model, _ = train(functools.partial(by_block, mesh=mesh))
    assert model.stem.weight.to_local().shape[0] == 6 // (xr.world_size() // 2)


def check_bfloat16_with_prefetch():
    precision = MixedPrecision(param_dtype=torch.bfloat16)
    train(functools.partial(by_block, mixed_precision=precision, prefetch=1), tolerance=0.05)


def check_accumulation_clipping_and_recomputation():
    def work(model, backward, step):
        with fsdp.no_sync(model):
            backward(model, step)
        backward(model, step + 10)
        fsdp.clip_grad_norm_(model, 0.5)

    train(lambda model: fsdp.checkpoint_module(by_block(model), policy={Block}), work=work)


def check_weights_are_used_without_a_forward_and_summoned():
    reference, model = build(1), by_block(build(1))
    x = inputs(0, 0)
    for twin in (reference, model):
        loss_of(F.linear(x.to(twin.stem.weight.device), twin.blocks[0].up.weight)).backward()
    torch.testing.assert_close(
        model.blocks[0].up.weight.grad.full_tensor().cpu(), reference.blocks[0].up.weight.grad
    )
    for twin in (reference, model):
        with fsdp.summon_full_params(twin), torch.no_grad():
            twin.blocks[0].down.bias[1] = 5
    assert_same(model, reference)


def check_recomputation_takes_keywords_and_repeats_dropout():
    class Noisy(nn.Linear):
        def forward(self, x, *, scale):
            return F.dropout(super().forward(x), 0.5).square() * scale

    model = nn.Sequential(Noisy(6, 64))
    nn.init.ones_(model[0].bias), nn.init.zeros_(model[0].weight)
    fsdp.checkpoint_module(fully_shard(model[0], device_id=torch_xla.device(), reduce_op="sum"))
    output = model[0](
        torch.ones(1, 6, device=torch_xla.device()), scale=torch.ones((), device=torch_xla.device())
    )
    (gradient,) = torch.autograd.grad(output.sum(), [model[0].bias])
    torch_xla.sync()
    assert 0 < output.cpu().count_nonzero() < 64
    torch.testing.assert_close(gradient.cpu(), 2 * output.detach().cpu()[0])


def _hlo_of_a_step(model):
    device_step(model, 0)
    hlo = torch_xla._XLAC._get_xla_tensors_hlo([param.grad.to_local() for param in model.parameters()])
    model.zero_grad()
    torch_xla.sync()
    return {
        name: len(re.findall(rf" {name}\(", hlo)) for name in ("all-gather", "reduce-scatter", "opt-barrier")
    }


def check_the_graph_holds_the_gathers_and_barriers():
    """Four units. Two of them, all but the root and the last, are gathered again."""
    zero3 = _hlo_of_a_step(by_block(build()))
    assert zero3 == {"all-gather": 4 + 2, "reduce-scatter": 4, "opt-barrier": 4 + 4 + 4}
    assert _hlo_of_a_step(by_block(build(), strategy=ShardingStrategy.SHARD_GRAD_OP))["all-gather"] == 4
    recomputed = _hlo_of_a_step(fsdp.checkpoint_module(by_block(build()), policy={Block}))
    assert recomputed == {**zero3, "opt-barrier": zero3["opt-barrier"] + 3}


def _transport_as_on_a_tpu(**environment):
    host = runtime_of(by_block(build(1))).comm.transport(_whole_job(), torch_xla.device())._host
    tpu = mock.patch.object(xla, "xr", types.SimpleNamespace(device_type=lambda: "TPU"))
    everyone.wait()  # The devices are threads, and share what is patched.
    with _one_at_a_time, tpu, mock.patch.dict(os.environ, environment):
        transport = xla.XlaTransport([range(xr.world_size())], torch_xla.device(), host)
    everyone.wait()
    return transport


def _whole_job():
    return xla_comm.groups_of(None, None, shard=True)[0]


def _pins_of(transport):
    """Whether each collective is pinned. The graph is only traced: CPU devices have no all-reduce."""
    row = torch.ones(4, device=torch_xla.device())
    rows = transport.stack(row)
    transport._reduce_scatter(row, rows.view(-1), 0.5)
    transport.all_reduce(row)
    hlo = torch_xla._XLAC._get_xla_tensors_hlo([row])
    del row, rows
    torch_xla.sync()
    return ["constrain_layout=true" in line for line in re.findall(r" (?:all-\w+|reduce-scatter)\(.*", hlo)]


def check_a_tpu_gets_pinned_layouts_unless_the_user_unpins_them():
    pinned, unpinned = _transport_as_on_a_tpu(), _transport_as_on_a_tpu(**{xla.PIN_VARIABLE: "0"})
    assert (_pins_of(pinned), _pins_of(unpinned)) == ([True] * 3, [False] * 3)

    def spec(rows):
        return BucketSpec(Layout([(rows, 2)], xr.world_size()), *[torch.float32] * 4)

    assert unpinned.allocate([spec(8)]) and pinned.allocate([spec(7)])
    with pytest.raises(ShardingError, match="is safe only if all ranks compile the same graph"):
        unpinned.allocate([spec(7)])


def check_ranks_that_are_threads_connect_through_one_tcp_store():
    """As on a TPU with two cores for each process. A client that waits for a key is locked."""
    if everyone.wait() == 0:
        xla_comm._stores["shared"] = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    everyone.wait()
    time.sleep(0.5 * xr.global_ordinal())
    network = xla_comm.XlaCommContext(range(xr.world_size()), None, "connecting")
    assert network.control.exchange(network.rank) == list(range(xr.world_size()))
    everyone.wait()
    network.close()


def check_a_step_is_one_graph_that_is_compiled_once():
    model = by_block(build(2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    counts = []
    for step in range(7):
        device_step(model, step)
        fsdp.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        everyone.wait()
        counts.append([metrics.metric_data(name)[0] for name in ("CompileTime", "ExecuteTime")])
        counts[-1].append((metrics.metric_data("TransferFromDeviceTime") or [0])[0])
        everyone.wait()
    assert [after - before for before, after in zip(counts[2], counts[6], strict=True)] == [
        0,
        4 * xr.world_size(),
        0,
    ]


def check_an_infinity_does_not_spread_to_the_next_collective():
    model = nn.Sequential(nn.Linear(6, 4, bias=False), nn.Linear(6, 4, bias=False))
    nn.init.constant_(model[0].weight, torch.inf), nn.init.ones_(model[1].weight)
    fully_shard(model, policy={nn.Linear}, device_id=torch_xla.device())
    with torch.no_grad():
        first, second = (layer(torch.ones(6, device=torch_xla.device())) for layer in model)
    torch_xla.sync()
    assert first.cpu().isinf().all() and second.cpu().tolist() == [6] * 4


def check_a_model_from_the_meta_device_and_its_copy():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5))
    fully_shard(model, device_id=torch_xla.device())
    twin = copy.deepcopy(model)
    outputs = [each(inputs(0, 0).to(torch_xla.device())) for each in (model, twin)]
    torch_xla.sync()
    assert outputs[0].cpu().isfinite().all() and torch.equal(outputs[0].cpu(), outputs[1].cpu())


def check_what_xla_cannot_do_is_refused_by_name():
    model = by_block(build())
    with pytest.raises(ShardingError, match="Stack is already sharded"):
        by_block(model)
    with pytest.raises(ShardingError, match="cpu_offload is not available on XLA"):
        by_block(build(), cpu_offload=True)
    with pytest.raises(ShardingError, match="cpu_offload is not available on XLA"):
        by_block(build(), cpu_offload=fsdp.CPUOffload(offload_params=False, offload_optimizer=True))
    with pytest.raises(ShardingError, match="offloaded is not available on XLA"), fsdp.offloaded(model):
        pass
    with pytest.raises(ShardingError, match="weight_cache is not available on XLA"):
        by_block(build(), weight_cache="1MiB")
    with pytest.raises(ShardingError, match="memory is not available on XLA"):
        by_block(build(), memory="auto")
    with pytest.raises(ShardingError, match=r"Linear has checkpoint_module\(offload=True\), which XLA"):
        fsdp.checkpoint_module(nn.Linear(2, 2), offload=True)(torch.ones(2, device=torch_xla.device()))
    with pytest.raises(ShardingError, match="distribute_optimizer is not available on XLA"):
        distribute_optimizer(torch.optim.SGD, by_block(build()).parameters())
    with pytest.raises(ShardingError, match="post_local_sgd is not available on XLA"):
        replicate(build(), device_id=torch_xla.device(), post_local_sgd=fsdp.PostLocalSGD(start_step=1))
    with pytest.raises(ShardingError, match="join is not available on XLA"), fsdp.join(model):
        pass
    with pytest.raises(fsdp.RankMismatchError, match=r"rank 0: gathering blocks\.0.*gathering blocks\.1"):
        device_step(model.blocks[min(xr.global_ordinal(), 1)], 0) or device_step(model, 0)
    fresh = by_block(build())
    for each in (model, fresh):  # Nothing is left of the step that was refused.
        device_step(each, 0)
        torch.optim.SGD(each.parameters(), lr=0.1).step()
        torch_xla.sync()
    torch.testing.assert_close(
        *(dict(fsdp.full_state_dict(each, rank0_only=False)) for each in (model, fresh))
    )


def check_a_ranks_own_values_in_a_weight_are_refused_before_a_save():
    model = by_block(build(1))
    with torch.no_grad():
        model.head.bias.add_(torch.full((6,), float(xr.global_ordinal())).to(torch_xla.device()))
    with pytest.raises(ShardingError, match=r"changing head\.bias, rank 1 used another tensor"):
        fsdp.save_checkpoint(os.path.join(os.environ["CHECKPOINTS"], "unequal"), model)


def check_checkpoints_go_both_ways():
    """The test has saved `eager` from plain training, and will load `xla`."""
    folder = os.environ["CHECKPOINTS"]
    model = by_block(build(1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    step = fsdp.load_checkpoint(f"{folder}/eager", model, optimizer, restore_rng=False).extra["step"]
    loss_of(model(inputs(step, 0).to(torch_xla.device()))).backward()
    optimizer.step()
    fsdp.save_checkpoint(f"{folder}/xla", model, optimizer)


def check_a_manager_resumes_and_weights_stream_out():
    folder, saved = f"{os.environ['CHECKPOINTS']}/managed", by_block(build(1))
    loaded = by_block(Stack(1))
    with fsdp.CheckpointManager(folder, saved) as manager:
        manager.save(1)
        assert not manager.stop_requested()
    assert fsdp.CheckpointManager(folder, loaded).resume().step == 1
    streamed = dict(fsdp.iter_full_state(loaded, dtype=torch.bfloat16, device="cpu"))
    torch.testing.assert_close(streamed, dict(build(1).bfloat16().state_dict()))
