"""Compares the planner's predictions with real runs on CPU ranks, and times it on a 70B Llama.

The runs use the collectives transport. Memory is what torch's profiler sees the allocator hand out, and
traffic is what is given to gloo. The exit status is 1 if a target is missed.
"""

import argparse
import contextlib
import copy
import functools
import gc
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from composable_fsdp import MixedPrecision, ShardingStrategy, checkpoint_module, fully_shard, plan
from composable_fsdp._runtime.units.lookup import units_in
from composable_fsdp._transport.levels import TwoLevelTransport
from composable_fsdp.testing import RankPool

TOLERANCE, MOST_SECONDS, MOST_BYTES = 0.10, 15, 10**9
EXACT = ("parameters", "gradients", "optimizer", "traffic")

LLAMA_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 2003, "hidden_size": 256, "intermediate_size": 1031, "num_hidden_layers": 6}
    config = LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=2, use_cache=False)
    tokens = torch.randint(2003, (2, 128))
    return LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens}


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 2003, "d_model": 192, "d_kv": 32, "d_ff": 768, "num_layers": 3, "num_heads": 6}
    config = T5Config(**sizes, decoder_start_token_id=0, use_cache=False)
    inputs = {"input_ids": torch.randint(2003, (2, 128)), "labels": torch.randint(2003, (2, 64))}
    return T5ForConditionalGeneration(config), inputs


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(hidden_sizes=[64, 128, 256, 512], depths=[2, 2, 2, 2], num_labels=11)
    inputs = {"pixel_values": torch.randn(8, 3, 96, 96), "labels": torch.randint(11, (8,))}
    return ResNetForImageClassification(config), inputs


MODELS = {"Llama": llama, "T5": t5, "ResNet": resnet}
CASES = {
    "full shard": {},
    "shard grad op": {"strategy": ShardingStrategy.SHARD_GRAD_OP},
    "no shard": {"strategy": ShardingStrategy.NO_SHARD},
    "recomputed": {"recompute": True},
    "bfloat16": {"mixed_precision": MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)},
}


class CountingBackend:
    """Counts the bytes that are handed to gloo. An all-reduce counts as a ring would send it."""

    def __init__(self, backend):
        self.backend, self.sent = backend, 0

    def send(self, tensors, *args):
        self.sent += tensors[0].nbytes
        return self.backend.send(tensors, *args)

    def allreduce(self, tensors):
        size = self.backend.size()
        self.sent += 2 * (size - 1) * tensors[0].nbytes // size
        return self.backend.allreduce(tensors)

    def __getattr__(self, name):
        return getattr(self.backend, name)


def stored_bytes(tensors):
    """The size of the memory that the local parts lie in, so with its padding."""
    storages = [tensor.to_local().untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def shard(model, *, policy="auto", recompute=False, shard_group_size=None, **options):
    if recompute:
        checkpoint_module(model, policy=policy if recompute is True else recompute)
    if shard_group_size:
        shape = (dist.get_world_size() // shard_group_size, shard_group_size)
        options["mesh"] = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))
    fully_shard(model, policy=policy, **options)
    topologies = [bucket.topologies[0] for unit in units_in(model) for bucket in unit.handle.own]
    return {
        level for each in topologies for whole in (each.shards, each.replicas) for level in levels_of(whole)
    }


def levels_of(transport):
    is_split = isinstance(transport, TwoLevelTransport)
    return [transport.flat, transport.within, transport.across] if is_split else [transport]


def allocator_levels(work):
    """`work()`, and a function from the name of a range to the most bytes that were allocated in it."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    gc.collect()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch.profiler")
        with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
            result = work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event for event in events if event.name() == "[memory]"]
    levels = list(zip(changes, itertools.accumulate(event.nbytes() for event in changes), strict=True))

    def peak_in(name):
        last = [event for event in events if event.name() == name][-1]
        return max(level for event, level in levels if last.start_ns() <= event.start_ns() <= last.end_ns())

    return result, peak_in


def measure(original, inputs, options, keep_buffers=True):
    """Train a copy of `original` on this rank, and return the figures of its third step."""
    figures, peak_in = allocator_levels(
        lambda: _train(*copy.deepcopy((original, inputs)), options, keep_buffers)
    )
    return {**figures, "peak": peak_in("step")}


def _train(model, inputs, options, keep_buffers):
    transports = shard(model, **options)
    pools = [pool for transport in transports for pool in (transport.scratch, transport.results)]
    counters = {t: CountingBackend(t._links.backend) for t in transports if t.size > 1}
    optimizer = torch.optim.AdamW(model.parameters())
    for pool in pools:
        pool.keeps = keep_buffers
        pool.clear()  # blocks from before the profiler started would be used, and not counted
    try:
        for transport, counter in counters.items():
            transport._links.backend = counter
        for _ in range(5 if options.get("weight_cache") else 3):
            optimizer.zero_grad()
            before = sum(counter.sent for counter in counters.values())
            with only_memory_recorded("step"):
                loss_of(model(**inputs)).backward()
                optimizer.step()
        states = [
            value for state in optimizer.state.values() for key, value in state.items() if key != "step"
        ]
        return {
            "parameters": stored_bytes(model.parameters()),
            "gradients": stored_bytes(param.grad for param in model.parameters() if param.grad is not None),
            "optimizer": stored_bytes(states),
            "traffic": sum(counter.sent for counter in counters.values()) - before,
        }
    finally:
        for transport, counter in counters.items():
            transport._links.backend = counter.backend
        for pool in pools:
            pool.keeps = True
            pool.clear()


@contextlib.contextmanager
def only_memory_recorded(name):
    """A range in the profile, without the operations in it, which are slow to record."""
    with torch.profiler.record_function(name):
        torch.autograd._enable_record_function(False)
        try:
            yield
        finally:
            torch.autograd._enable_record_function(True)


def loss_of(output):
    return output.mean() if isinstance(output, torch.Tensor) else output.loss


def figures_of(planned):
    state = {key: getattr(planned.memory, key) for key in EXACT[:3]}
    return {**state, "traffic": planned.traffic.total, "peak": planned.peak_bytes}


def compare(name, case, pool):
    torch.manual_seed(0)
    model, inputs = MODELS[name]()
    options = CASES[case]
    planned = plan(model, world_size=pool.world_size, example_inputs=inputs, device="cpu", **options)
    job = functools.partial(_measure_case, name, case)
    measured = pool.run(job, env={"COMPOSABLE_FSDP_TRANSPORT": "collectives"}, timeout=900)[0]
    predicted = figures_of(planned)
    error = predicted["peak"] / measured["peak"] - 1
    met = all(predicted[key] == measured[key] for key in EXACT) and abs(error) <= TOLERANCE
    return {
        "model": name,
        "case": case,
        "predicted": predicted,
        "measured": measured,
        "error": error,
        "met": met,
    }


def _measure_case(name, case):
    return measure(*MODELS[name](), CASES[case])


def time_the_command():
    """The whole command in a new process, with its imports."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        options = ["--world-size", "512", "--batch", "1", "--seq", "8192", "--precision", "bf16", "--json"]
        start = time.perf_counter()
        command = [sys.executable, "-m", "composable_fsdp", "plan", folder, *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            output = process.stdout.read()
            usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - start
    resident = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "parameters": json.loads(output)["parameters"],
        "seconds": seconds,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "resident_bytes": resident,
        "met": seconds < MOST_SECONDS and resident < MOST_BYTES,
    }


def print_table(results):
    print(
        f"{'':22}", *(f"{key:>20}" for key in EXACT), f"{'peak: planned':>14} {'measured':>12} {'error':>7}"
    )
    for row in results["runs"]:
        predicted, measured = row["predicted"], row["measured"]
        cells = [
            f"{measured[key]:,} "
            + ("exact" if predicted[key] == measured[key] else f"{predicted[key] - measured[key]:+,}")
            for key in EXACT
        ]
        peaks = f"{predicted['peak']:14,} {measured['peak']:12,} {row['error']:+7.1%}"
        print(f"{row['model']:7} {row['case']:14}", *(f"{cell:>20}" for cell in cells), peaks)
    large = results["llama_70b"]
    print(
        f"\nA Llama of {large['parameters']:,} parameters on 512 ranks: {large['seconds']:.1f} s "
        f"({large['cpu_seconds']:.1f} s of CPU) and {large['resident_bytes'] / 1e6:.0f} MB"
    )
    print("All targets are met." if results["met"] else "A target is missed.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--world-size", type=int, default=2)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    large = time_the_command()
    with RankPool(args.world_size) as pool:
        runs = [compare(name, case, pool) for name in args.models for case in args.cases]
    met = all(row["met"] for row in (*runs, large))
    results = {"world_size": args.world_size, "runs": runs, "llama_70b": large, "met": met}
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        print_table(results)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
