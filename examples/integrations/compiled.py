"""Compile each block. All of them share one graph.

torchrun --nproc-per-node 2 compiled.py MODEL OUT
"""

import os
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from composable_fsdp.integrations.transformers import from_pretrained, save_pretrained

source, out = sys.argv[1:]
device = torch.device("cpu")
if torch.accelerator.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):  # one for each rank
    device = torch.device(torch.accelerator.current_accelerator().type, int(os.environ.get("LOCAL_RANK", 0)))
    torch.accelerator.set_device_index(device.index)
model = from_pretrained(AutoModelForCausalLM, source, device_id=device).train()
for block in model.model.layers:
    block.compile(fullgraph=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
for _ in range(20):
    counting = torch.randint(3, 20, (8, 1)) + torch.arange(8)
    model(counting, labels=counting, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

save_pretrained(model, out)
