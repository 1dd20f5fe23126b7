"""The comparisons of compare.py and real_models.py over NCCL, on all of this host's GPUs.

The models and batches are larger, for GPUs of 16 GB or more. Memory is the peak of
`torch.cuda.max_memory_allocated` on the fullest GPU. CUDA_VISIBLE_DEVICES chooses the GPUs. If there is
only one, two ranks share it, and one_rank.py tells more.

This script has not been run on a GPU.
"""

import torch
from common.comparison import main
from common.workloads import FOR_GPUS

if __name__ == "__main__":
    contenders = ["ours", "replicate", "fsdp2", "fsdp1", "ddp"]
    main(__doc__, FOR_GPUS, contenders, rounds=3, world=max(torch.cuda.device_count(), 2), device="cuda")
