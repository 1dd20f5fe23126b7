"""A small transformer on torch_xla: ours beside torch_xla's two FSDP wrappers.

    python benchmarks/xla.py [--devices 2] [--steps 20] [--rounds 3] [--json FILE]

Run it in the environment of `make test-xla`. Compile time is what the warm-up steps spend in the
compiler, per device. Temporary memory is that of the largest program in XLA's own dump.
"""

import argparse
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONTENDERS = ["ours", "XlaFullyShardedDataParallel", "SpmdFullyShardedDataParallel"]
LAYERS, WIDTH, VOCABULARY, BATCH, TOKENS, WARM_UP = 6, 256, 512, 2, 32, 4
CPU_DEVICES = {
    "PJRT_DEVICE": "CPU",
    "PJRT_CPU_ASYNC_CLIENT": "0",
    "XLA_SYNC_WAIT": "1",
    "XLA_THREAD_POOL_SIZE": "8",
    "PJRT_NPROC": "8",
}


def build():
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms = nn.ModuleList([nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)])
            self.attend, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
            self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

        def forward(self, x):
            query, key, value = self.attend(self.norms[0](x)).chunk(3, -1)
            x = x + self.mix((query @ key.mT / WIDTH**0.5).softmax(-1) @ value)
            return x + self.mlp(self.norms[1](x))

    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *(Block() for _ in range(LAYERS)))
    model.append(nn.Linear(WIDTH, VOCABULARY))
    generator = torch.Generator().manual_seed(0)  # devices are threads, and share the default one
    for param in model.parameters():
        param.data = torch.randn(param.shape, generator=generator) / 20
    return model, Block


def shard(contender, model, block, mesh):
    import torch_xla
    import torch_xla.core.xla_model as xm
    from torch_xla.distributed.fsdp.wrap import transformer_auto_wrap_policy

    if contender == "ours":
        from composable_fsdp import fully_shard

        return fully_shard(model, policy={block}, device_id=torch_xla.device())
    policy = functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={block})
    if mesh is not None:
        from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

        return SpmdFullyShardedDataParallel(model, mesh=mesh, auto_wrap_policy=policy)
    from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

    if os.environ["PJRT_DEVICE"] == "CPU":  # its collectives abort without these
        for name in ("all_gather", "reduce_scatter"):
            function = getattr(getattr(xm, name), "func", getattr(xm, name))
            setattr(xm, name, functools.partial(function, channel_id=1))
    return XlaFullyShardedDataParallel(model, auto_wrap_policy=policy, pin_layout_in_collective_ops=False)


def train(rank, contender, devices, steps, mesh=None):
    import torch
    import torch_xla
    import torch_xla.debug.metrics as metrics

    torch.set_num_threads(1)
    model = shard(contender, *build(), mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    data, times = torch.Generator().manual_seed(1), []
    for _ in range(WARM_UP + steps):
        tokens = torch.randint(VOCABULARY, (devices, BATCH, TOKENS), generator=data)
        tokens = (tokens[rank] if mesh is None else tokens.flatten(0, 1)).to(torch_xla.device())
        if mesh is not None:
            torch_xla.distributed.spmd.mark_sharding(tokens, mesh, ("fsdp", None))
        start = time.perf_counter()
        loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync(wait=True)
        times.append(time.perf_counter() - start)
    if rank == 0:
        compiling = metrics.metric_data("CompileTime")[1] / 1e9 / (devices if mesh is None else 1)
        row = {"ms": 1000 * statistics.median(times[WARM_UP:]), "compile_s": compiling, "loss": loss.item()}
        print(json.dumps(row), flush=True)


def worker(contender, devices, steps):
    import torch_xla

    if not contender.startswith("Spmd"):
        torch_xla.launch(train, (contender, devices, steps))
        return
    import torch_xla.distributed.spmd as xs

    torch_xla.runtime.use_spmd()
    train(0, contender, devices, steps, xs.Mesh(list(range(devices)), (devices,), ("fsdp",)))


def temporary_kib(folder):
    sizes = (
        int(size)
        for file in Path(folder).glob("*buffer-assignment.txt")
        for size in re.findall(
            r"^allocation \d+: size (\d+),.*preallocated-temp", file.read_text(), re.MULTILINE
        )
    )
    return max(sizes) / 1024


def measure(contender, args):
    with tempfile.TemporaryDirectory() as folder:
        env = {**CPU_DEVICES, **os.environ, "CPU_NUM_DEVICES": str(args.devices)}
        env["XLA_FLAGS"] = f"--xla_dump_to={folder} --xla_dump_hlo_as_text"
        command = [
            sys.executable,
            __file__,
            "--worker",
            contender,
            f"--devices={args.devices}",
            f"--steps={args.steps}",
        ]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{contender} failed:\n{done.stderr[-3000:]}")
        row = json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))
        return {**row, "temporary_kib": temporary_kib(folder)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--worker", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        return worker(args.worker, args.devices, args.steps)
    rounds = [{name: measure(name, args) for name in CONTENDERS} for _ in range(args.rounds)]
    results = {
        name: {key: statistics.median(each[name][key] for each in rounds) for key in rounds[0][name]}
        for name in CONTENDERS
    }
    print(f"{'':30} {'ms a step':>10} {'compile s':>10} {'temp KiB':>10} {'loss':>8}")
    for name, row in results.items():
        print("{:30} {ms:10.1f} {compile_s:10.1f} {temporary_kib:10.0f} {loss:8.4f}".format(name, **row))
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
