"""Trains transformers under each contender, and compares step time, peak memory and loss.

    wide         60M parameters and few tokens: communication decides
    deep         49 small units: the host's overhead decides
    busy         12M parameters and many tokens: compute decides
    accumulate   wide, in four micro-batches
    frozen       wide, with only the norms trained
    decode       wide, eight forwards of one token and no backward

`ours` is `fully_shard` as it comes, which on one host means shared memory. `ours-wire` is held to
collectives, as on GPUs and clusters, and `ours-cache` also has a `weight_cache` that holds the whole
model. All use float32, fused AdamW and one thread a rank.

In each round every contender gets fresh processes, warms up, runs the timed steps, and then trains
on while its memory is sampled. The table has the medians over the rounds. Memory is the growth of the
proportional set size, so that a page which ranks share counts once.
"""

from common.comparison import main
from common.workloads import SYNTHETIC

if __name__ == "__main__":
    main(
        __doc__,
        SYNTHETIC,
        ["ours", "ours-wire", "ours-cache", "replicate", "fsdp2", "fsdp1", "ddp"],
        rounds=3,
    )
