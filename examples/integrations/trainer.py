"""Train with Hugging Face's Trainer.

torchrun --nproc-per-node 2 trainer.py MODEL OUT
"""

import sys

import torch
from transformers import AutoModelForCausalLM, TrainingArguments

from composable_fsdp.integrations.transformers import ShardedTrainer, from_pretrained

source, out = sys.argv[1:]
args = TrainingArguments(
    out, max_steps=20, learning_rate=1e-2, save_steps=10, use_cpu=not torch.cuda.is_available()
)
model = from_pretrained(AutoModelForCausalLM, source, device_id=args.device)
counting = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 19)[:, None] + torch.arange(8)]

trainer = ShardedTrainer(model, args, train_dataset=counting)
trainer.train()
trainer.save_model()
