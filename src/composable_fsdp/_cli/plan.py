"""Say how much memory and traffic a sharded job needs, and whether it fits.

It needs no ranks, no accelerator and no weights.
"""

import argparse
import contextlib
import json
import re
import sys
from typing import TypeVar

import torch
from torch import nn

from .._api.policy import Policy
from .._errors import ShardingError
from .._options import MixedPrecision, ShardingStrategy
from .._planner import chart, hub, plan, sources
from .._planner.adapters import QUANTIZATIONS
from .._planner.advice import auto_budget
from .._planner.optimizers import NAMED
from .._planner.study import undisturbed
from .._text import parse_size

T = TypeVar("T")

_STRATEGIES = {
    **{strategy.name.lower().replace("_", "-"): strategy for strategy in ShardingStrategy},
    "zero3": ShardingStrategy.FULL_SHARD,
    "zero2": ShardingStrategy.SHARD_GRAD_OP,
    "ddp": ShardingStrategy.NO_SHARD,
}
_DTYPES = {
    **dict.fromkeys(("fp32", "float32"), torch.float32),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16"), torch.float16),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # Values are checked in `run`, where a bad one gets a single line and not the whole usage.
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or folder, a config.json, or module:function")
    add("--world-size", "-n", required=True, metavar="N", help="the number of ranks")
    add("--batch", metavar="N", help="samples for each rank in a forward (default with --seq: 1)")
    add("--seq", metavar="N", help="tokens in a sample, such as 4096 or 4k; for images, the side in pixels")
    add("--memory", metavar="SIZE", help="one device's memory, such as 80GB: say if it fits, or what would")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--plot", metavar="FILE", help="draw memory against world size, as .png, .svg or .pdf")
    add = parser.add_argument_group("the job").add_argument
    add("--budget", metavar="SIZE", help="fully_shard's memory: a size, or auto for nine tenths of --memory")
    add("--micro-batches", metavar="N", help="forward and backward passes in a step (default: 1)")
    add("--ranks-per-host", metavar="N", help="how many ranks share a host (default: 8, or all on the cpu)")
    add("--strategy", default="full-shard", help="full-shard (default), shard-grad-op or no-shard")
    add("--shard-group-size", metavar="N", help="hybrid sharding: shard over groups of N ranks")
    add("--tensor-parallel", metavar="N", help="N of the ranks share each batch and divide the layers")
    add("--policy", default="auto", help="the units: auto (default), none, or class names with commas")
    add("--precision", metavar="DTYPE", help="mixed precision: compute in bf16 or fp16")
    add("--reduce-dtype", metavar="DTYPE", help="average gradients in this (default: as --precision)")
    add("--dtype", help="store the weights in this (default: fp32, or as the function makes them)")
    add("--lora-rank", metavar="N", help="freeze the model, and train adapters on its linear layers")
    add("--quantize", help=f"store the linear layers frozen, in {', '.join(QUANTIZATIONS)}")
    add("--optimizer", default="adamw", help=f"{', '.join(NAMED)} (default: adamw)")
    add("--recompute", action="store_true", help="recompute each unit's activations in backward")
    add("--offload", action="store_true", help="keep shards, gradients and optimizer in host memory")
    add("--offload-optimizer", action="store_true", help="keep only the optimizer's state there")
    add("--offload-inputs", action="store_true", help="with --recompute: keep the units' inputs there")
    add("--flatten", action="store_true", help="cut each unit as one vector, which pads less")
    add("--prefetch", metavar="N", help="how many units are gathered ahead")
    add(
        "--weight-cache",
        default="0",
        metavar="SIZE",
        help="memory for keeping weights gathered, such as 8GiB",
    )
    add("--attention", help="for a Hugging Face model: sdpa or eager (default: the model's choice)")
    add("--device", default="cuda", help="the kind of device: cuda (default), xpu or cpu")


def run(args: argparse.Namespace) -> int:
    world_size = _count("--world-size", args.world_size)
    assert world_size is not None
    batch, seq = _count("--batch", args.batch), _count("--seq", args.seq)
    group, prefetch = (
        _count("--shard-group-size", args.shard_group_size),
        _count("--prefetch", args.prefetch, 0),
    )
    limit = None if args.memory is None else parse_size(args.memory)
    budget = _budget(args.budget, limit)
    micro_batches = _count("--micro-batches", args.micro_batches) or 1
    ranks_per_host = _count("--ranks-per-host", args.ranks_per_host)
    strategy = _choice("--strategy", args.strategy, _STRATEGIES) or ShardingStrategy.FULL_SHARD
    precision = MixedPrecision(
        param_dtype=_choice("--precision", args.precision, _DTYPES),
        reduce_dtype=_choice("--reduce-dtype", args.reduce_dtype, _DTYPES),
    )
    dtype = _choice("--dtype", args.dtype, _DTYPES)
    optimizer = _choice("--optimizer", args.optimizer, {name: name for name in NAMED}) or "adamw"
    attention = _choice("--attention", args.attention, {"sdpa": "sdpa", "eager": "eager"})
    quantize = _choice("--quantize", args.quantize, {name: name for name in QUANTIZATIONS})
    lora_rank = _count("--lora-rank", args.lora_rank)
    if args.plot is not None:
        chart.check_target(args.plot)
    # What the model prints must not end up in the JSON.
    with undisturbed(), hub.no_hub_kernels(), contextlib.redirect_stdout(sys.stderr):
        model, inputs = sources.load(
            args.model, batch=batch, seq=seq, dtype=dtype, attention=attention, quantized=bool(quantize)
        )
        result = plan(
            model,
            world_size=world_size,
            policy=_policy(args.policy, model),
            strategy=strategy,
            mixed_precision=precision,
            optimizer=optimizer,
            example_inputs=inputs,
            recompute=args.recompute,
            offload_inputs=args.offload_inputs,
            offload_optimizer=args.offload_optimizer,
            cpu_offload=args.offload,
            shard_group_size=group,
            flatten_parameters=args.flatten,
            prefetch=prefetch,
            device=args.device,
            weight_cache=args.weight_cache,
            tensor_parallel=_count("--tensor-parallel", args.tensor_parallel) or 1,
            lora_rank=lora_rank,
            quantize=quantize,
            memory=budget,
            micro_batches=micro_batches,
            ranks_per_host=ranks_per_host,
        )
        text = json.dumps(result.to_dict(limit), indent=2) if args.json else result.table(limit)
        if args.plot is not None:
            result.plot(args.plot, limit)
    print(text)
    return 0


def _budget(text: str | None, limit: int | None) -> int | None:
    if text is None:
        return None
    if text.strip().lower() != "auto":
        return parse_size(text)
    if limit is None:
        raise ShardingError("--budget auto needs the device's size. Give --memory too.")
    return auto_budget(limit)


def _count(option: str, text: str | None, least: int = 1) -> int | None:
    """`4096`, `4,096` or `4k`."""
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,9}|[0-9]{1,3}(?:[,_][0-9]{3}){1,2})\s*(k?)", text.strip().lower())
    number = int(re.sub(r"\D", "", match[1])) * (1024 if match[2] else 1) if match else -1
    if number < least:
        raise ShardingError(f"{option} must be a whole number of at least {least}, not {text!r}.")
    return number


def _choice(option: str, text: str | None, choices: dict[str, T]) -> T | None:
    if text is None:
        return None
    plain = {name.replace("-", ""): value for name, value in choices.items()}
    key = re.sub(r"[-_\s]|^torch\.", "", text.lower())
    if key not in plain:
        raise ShardingError(f"{option} must be one of {', '.join(choices)}, not {text!r}.")
    return plain[key]


def _policy(text: str, model: nn.Module) -> Policy:
    if (word := text.strip().lower()) in ("auto", "none"):
        return "auto" if word == "auto" else None
    classes = {type(module) for module in model.modules()}
    names, known = text.replace(",", " ").split() or [text], {kind.__name__ for kind in classes}
    if missing := [name for name in names if name not in known]:
        raise ShardingError(f"--policy: the model has no {missing[0]!r}. It has {', '.join(sorted(known))}.")
    return {kind for kind in classes if kind.__name__ in names}
