"""Train a small Llama with tensor parallelism, or a small Mixtral with expert parallelism, on shards.

torchrun --nproc-per-node 4 parallel.py llama
torchrun --nproc-per-node 4 parallel.py mixtral

Each rank also trains a plain copy on all the batches, and the script fails unless both reach one loss.
"""

import argparse
import os

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig

from composable_fsdp import clip_grad_norm_, full_state_dict
from composable_fsdp.integrations.transformers import from_config

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("model", choices=["llama", "mixtral"])
name = parser.parse_args().model

world, device = int(os.environ.get("WORLD_SIZE", 1)), torch.device("cpu")
if world % 2:
    parser.error("it needs an even number of ranks. Start it with torchrun.")
if torch.accelerator.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):  # one for each rank
    device = torch.device(torch.accelerator.current_accelerator().type, int(os.environ["LOCAL_RANK"]))
    torch.accelerator.set_device_index(device.index)

sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
if name == "llama":  # Two ranks share each batch.
    config, meshes = LlamaConfig(**sizes, **heads), {"fsdp_size": world // 2, "tp_size": 2}
else:  # Each rank has a batch of its own, and half of the experts.
    config, meshes = MixtralConfig(**sizes, **heads, num_local_experts=4), {"fsdp_size": world, "ep_size": 2}

torch.manual_seed(0)
model = from_config(AutoModelForCausalLM, config, distributed_config=meshes, device_id=device).train()
plain = AutoModelForCausalLM.from_config(config).to(device).train()
plain.load_state_dict(full_state_dict(model, rank0_only=False))
optimizers = [torch.optim.AdamW(each.parameters(), lr=1e-2) for each in (model, plain)]

data = torch.Generator().manual_seed(0)
for step in range(1, 11):
    counting = (torch.randint(3, 20, (4 * world, 1), generator=data) + torch.arange(8)).to(device)
    mine = counting.chunk(meshes["fsdp_size"])[dist.get_rank() * meshes["fsdp_size"] // world]
    loss, plain_loss = model(mine, labels=mine).loss, plain(counting, labels=counting).loss
    loss.backward()
    plain_loss.backward()
    clip_grad_norm_(model, 1.0)
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()

    mean = loss.detach() / world
    dist.all_reduce(mean)
    if dist.get_rank() == 0:
        print(f"step {step}: loss {mean.item():.5f}, in one process {plain_loss.item():.5f}")
    torch.testing.assert_close(mean, plain_loss.detach(), rtol=1e-3, atol=0)
