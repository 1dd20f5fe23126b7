"""Fine-tunes a language model with QLoRA: 4-bit weights that are sharded, adapters and an 8-bit optimizer.

    torchrun --standalone --nproc-per-node 2 examples/qlora.py [--model NAME] [--out FOLDER]

The ranks share each batch, so the losses are the same at any number of them. OUT gets the adapter.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from bitsandbytes.optim import AdamW8bit
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from composable_fsdp import clip_grad_norm_
from composable_fsdp.integrations.peft import save_adapter
from composable_fsdp.integrations.transformers import from_pretrained

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def own_device():
    if torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        return torch.device("cpu")
    torch.cuda.set_device(index := int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", index)


def load_model(name, device):
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.float32 if device.type == "cpu" else torch.bfloat16,
    )
    return from_pretrained(AutoModelForCausalLM, name, quantization_config=four_bits, device_id=device)


def train(model, args, device):
    model = prepare_model_for_kbit_training(model, activation_checkpointing_kwargs={"use_reentrant": False})
    torch.manual_seed(0)  # the same adapters on all ranks
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(model, lora).train()
    optimizer = AdamW8bit([param for param in model.parameters() if param.requires_grad], lr=args.lr)
    text = "\n".join(topics.values())[:100_000]  # the language reference that ships with Python
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    for step in range(1, args.steps + 1):
        draws = torch.Generator().manual_seed(step)
        starts = torch.randint(len(tokens) - args.length, (args.batch_size, 1), generator=draws)
        mine = tokens[starts + torch.arange(args.length)].chunk(WORLD)[RANK].to(device)
        loss = model(mine, labels=mine, use_cache=False).loss
        loss.backward()
        clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach() / WORLD
        if WORLD > 1:
            dist.all_reduce(loss)
        if RANK == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    return model


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="default: %(default)s")
    parser.add_argument("--out", default="out/qlora", help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=20, help="default: %(default)s")
    parser.add_argument("--batch-size", type=int, default=4, help="over all ranks (default: %(default)s)")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sample (default: %(default)s)")
    parser.add_argument("--lr", type=float, default=3e-4, help="default: %(default)s")
    args = parser.parse_args()
    if args.batch_size < 1 or args.batch_size % WORLD:
        parser.error(f"--batch-size must be a positive multiple of the number of ranks, {WORLD}.")
    return args


if __name__ == "__main__":
    arguments, here = parse_arguments(), own_device()
    save_adapter(train(load_model(arguments.model, here), arguments, here), arguments.out)
    if dist.is_initialized():
        dist.destroy_process_group()
