"""The clusters, the models' shapes, and the jobs that pair them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .timeline import PER_HOST, Cluster

A100 = Cluster(250e12, 190e12, 1.7e12, link=230e9, network=150e9, gib=72)
H100 = Cluster(650e12, 450e12, 2.7e12, link=350e9, network=300e9, gib=72)
H100_ETHERNET = H100._replace(network=12e9)
L40S_PCIE = Cluster(220e12, 150e12, 0.75e12, link=18e9, network=12e9, gib=40, all_to_all=0.5)


class Shape(NamedTuple):
    layers: int
    width: int
    hidden: int
    """Of the feed-forward layer, or of one expert."""
    keys: int
    vocabulary: int = 128256
    queries: int = 0
    """Where it is not the width."""
    experts: int = 0
    active: int = 0
    """How many experts each token goes to."""


SMALL = Shape(28, 1024, 3072, 512, 32768)
LLAMA_8B = Shape(32, 4096, 14336, 1024)
LLAMA_70B = Shape(80, 8192, 28672, 1024)
QWEN3_30B_A3B = Shape(48, 2048, 768, 512, 151936, queries=4096, experts=128, active=8)


class Job(NamedTuple):
    shape: Shape
    cluster: Cluster
    ranks: int
    tokens: int
    """In one micro-batch of one rank."""
    recompute_every: int = 0
    micro_batches: int = 1
    lora_rank: int = 0
    reduce_dtype: torch.dtype = torch.float32
    hybrid: bool = False
    """Weights are sharded within a host, and replicated across hosts."""
    loss_chunk: int = 0
    """If given, the head and the loss run on this many tokens at a time, and are recomputed."""
    offload_inputs: bool = False
    offload_optimizer: bool = False
    """Only `ours` and `ours-budget` take these two."""
    tuned: Mapping[str, Any] = {}
    """The fields that `fsdp2-tuned` changes. Only it sets the next two."""
    gathered: bool = False
    """Weights stay gathered until the step."""
    unsynced: bool = False
    """Whole gradients are held until the last micro-batch."""

    @property
    def shards(self) -> int:
        return PER_HOST if self.hybrid else self.ranks

    def tiny(self) -> "Job":
        experts = {"experts": self.ranks, "active": 2} if self.shape.experts else {}
        return self._replace(shape=Shape(2, 256, 64, 128, 512, **experts), tokens=self.ranks)


JOBS = {
    "pretrain": Job(LLAMA_8B, H100, 64, 8192, recompute_every=2, tuned={"recompute_every": 0}),
    "finetune": Job(LLAMA_8B, H100, 8, 1024, tuned={"gathered": True}),
    "finetune-70b": Job(LLAMA_70B, H100, 32, 2048, recompute_every=1, tuned={"recompute_every": 2}),
    "small": Job(SMALL, H100, 8, 1024, tuned={"gathered": True}),
    "lora": Job(
        LLAMA_8B,
        H100,
        8,
        1024,
        recompute_every=1,
        lora_rank=16,
        tuned={"gathered": True, "recompute_every": 0},
    ),
    "pcie": Job(
        LLAMA_8B,
        L40S_PCIE,
        8,
        2048,
        recompute_every=1,
        micro_batches=4,
        reduce_dtype=torch.bfloat16,
        tuned={"gathered": True},
    ),
    "ethernet": Job(
        LLAMA_8B,
        H100_ETHERNET,
        16,
        4096,
        recompute_every=1,
        micro_batches=4,
        tuned={"hybrid": True, "recompute_every": 0},
    ),
    "moe": Job(QWEN3_30B_A3B, H100, 64, 4096, recompute_every=1, tuned={"gathered": True}),
    "hybrid": Job(
        LLAMA_8B,
        H100,
        32,
        2048,
        recompute_every=2,
        micro_batches=2,
        hybrid=True,
        tuned={"gathered": True, "recompute_every": 0},
    ),
}
PUBLISHED = {
    "titan-8b": Job(LLAMA_8B, A100, 64, 8192, recompute_every=2),
    "titan-70b": Job(LLAMA_70B, A100, 64, 8192, recompute_every=1),
}
"""These check the model. torchtitan measured FSDP2 on them: 2,904 and 331 tokens a second on each GPU."""
