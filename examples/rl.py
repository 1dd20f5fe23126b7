"""Teaches a chat model to answer briefly, by reinforcement learning on devices that a generator shares.

    torchrun --standalone --nproc-per-node 2 examples/rl.py [--model NAME]

The generator is a plain copy of the model, which stands in for an inference engine. In each step the trainer
sleeps and streams its weights across, the generator answers, and the trainer wakes and learns from that.
"""

import argparse
import copy
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from composable_fsdp import accumulate, clip_grad_norm_, fully_shard, iter_full_state, offloaded

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
QUESTIONS = ["What is the capital of France?", "What colour is the sky?", "What do bees make?"]
"""On two ranks one gets two of them, and the other one."""


def answer(generator, tokenizer, number, step, args):
    """Samples a group of answers. Each comes with its prompt's length, and its advantage over the group."""
    chat = [{"role": "system", "content": "Answer."}, {"role": "user", "content": QUESTIONS[number]}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    torch.manual_seed(step * len(QUESTIONS) + number)
    options = {
        "do_sample": True,
        "top_k": 0,
        "max_new_tokens": args.length,
        "num_return_sequences": args.group,
    }
    rows, start = (
        generator.generate(**prompt.to(generator.device), **options).cpu(),
        prompt.input_ids.shape[1],
    )
    ended = (rows[:, start:] == tokenizer.eos_token_id).cumsum(1) > 0
    lengths = ((~ended).sum(1) + 1).clamp(max=args.length)
    rewards = 1 - lengths / args.length
    advantages = (rewards - rewards.mean()).tolist()
    return [
        (row[: start + n], start, gain) for row, n, gain in zip(rows, lengths, advantages, strict=True)
    ], rewards


def policy_loss(model, answers, device):
    """The sum over the answers' tokens, and their count."""
    rows, starts, advantages = zip(*answers, strict=True)
    tokens = pad_sequence(rows, batch_first=True, padding_value=-100).to(device)
    logits = model(tokens.clamp(min=0), use_cache=False).logits
    labels = tokens[:, starts[0] :]
    losses = F.cross_entropy(logits[:, starts[0] - 1 : -1].mT.float(), labels, reduction="none")
    return losses.sum(1) @ torch.tensor(advantages, device=device), (labels >= 0).sum()


def halves(answers):
    return [half for half in (answers[::2], answers[1::2]) if half]


def main(args):
    has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if has_gpus else torch.device("cpu")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_kernels=False)
    generator = copy.deepcopy(model).requires_grad_(False)
    fully_shard(model, policy="auto", device_id=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    for step in range(args.steps + 1):
        with offloaded(model, optimizer):  # The device is the generator's.
            weights = generator.to(device).state_dict()
            for name, weight in iter_full_state(model, device=device):
                weights[name].copy_(weight)
            if step == args.steps:
                break
            groups = [answer(generator, tokenizer, n, step, args) for n in range(RANK, len(QUESTIONS), WORLD)]
            del weights, weight
            generator.cpu()

        batches = [answers for answers, _ in groups]
        accumulate(model, batches, lambda answers: policy_loss(model, answers, device), split=halves)
        clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()

        total = torch.tensor(sum(rewards.mean().item() for _, rewards in groups), device=device)
        if WORLD > 1:
            torch.distributed.all_reduce(total)
        if RANK == 0:
            tokens, start, _ = batches[0][0]
            text = tokenizer.decode(tokens[start:], skip_special_tokens=True)
            print(
                f"Step {step + 1}: reward {total / len(QUESTIONS):.3f}, for answers like {text!r}", flush=True
            )

    if RANK == 0:
        generator.save_pretrained(args.out / "model")
        tokenizer.save_pretrained(args.out / "model")


def parse(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a chat model")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--group", type=int, default=8, help="answers to each question")
    parser.add_argument("--length", type=int, default=24, help="the most tokens in an answer")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--out", type=Path, default=Path("out/rl"))
    return parser.parse_args(argv)


if __name__ == "__main__":
    main(parse())
    if WORLD > 1:
        torch.distributed.destroy_process_group()
