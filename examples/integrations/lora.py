"""Train a LoRA adapter on a sharded, frozen base, and save it in PEFT's format.

torchrun --nproc-per-node 2 lora.py MODEL OUT
"""

import os
import sys

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from composable_fsdp.integrations.peft import save_adapter
from composable_fsdp.integrations.transformers import from_pretrained

source, out = sys.argv[1:]
device = torch.device("cpu")
if torch.accelerator.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):  # one for each rank
    device = torch.device(torch.accelerator.current_accelerator().type, int(os.environ.get("LOCAL_RANK", 0)))
    torch.accelerator.set_device_index(device.index)
base = from_pretrained(AutoModelForCausalLM, source, device_id=device)
torch.manual_seed(0)  # the same adapters on all ranks
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")).train()
optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=1e-2)

torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)
for _ in range(20):
    counting = (torch.randint(3, 20, (8, 1)) + torch.arange(8)).to(device)
    model(counting, labels=counting).loss.backward()
    optimizer.step()
    optimizer.zero_grad()

save_adapter(model, out)
