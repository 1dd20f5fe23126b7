"""Fine-tunes a language model on a text, sharded over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py [--text FILE] [--model NAME] [--resume]

OUT/checkpoint holds what --resume needs, at any number of ranks. OUT/model is for `from_pretrained`.
"""

import argparse
import os
import resource
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from tokenizers import ByteLevelBPETokenizer
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from composable_fsdp import (
    CheckpointError,
    clip_grad_norm_,
    full_state_dict,
    fully_shard,
    load_checkpoint,
    save_checkpoint,
)

DEFAULT_MODEL = "distilbert/distilgpt2"
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def say(text):
    if RANK == 0:
        print(text, flush=True)


def read_text(path):
    if path is None:
        return "\n".join(topics.values())
    try:
        utf16 = path.read_bytes()[:2] in (b"\xff\xfe", b"\xfe\xff")
        return path.read_text("utf-16" if utf16 else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"Can't read {path} as UTF-8 text: {error}")


def load_model(name):
    """The model, its tokenizer and a learning rate that suits it."""
    try:
        # torch's own kernels run on every device, and those from the Hub only on some.
        model = AutoModelForCausalLM.from_pretrained(
            name or DEFAULT_MODEL, dtype=torch.float32, use_kernels=False
        )
        return model, AutoTokenizer.from_pretrained(name or DEFAULT_MODEL), 1e-4
    except (OSError, ValueError) as error:
        if name:
            sys.exit(f"Can't load {name}: {error}")
    say(f"Can't download {DEFAULT_MODEL}: no network? Training a small model from scratch instead.")
    letters = ByteLevelBPETokenizer()
    letters.train_from_iterator([], show_progress=False)  # With no text to learn from, a token is a byte.
    config = transformers.GPT2Config(
        vocab_size=256, n_embd=128, n_layer=4, n_head=4, bos_token_id=None, eos_token_id=None
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters)
    return transformers.GPT2LMHeadModel(config), tokenizer, 2e-3


def loss_on(model, tokens, step, args):
    """The batch follows from the step alone, so a resumed run goes on where the last one stopped."""
    draws = torch.Generator().manual_seed(step)
    starts = torch.randint(len(tokens) - args.length + 1, (WORLD, args.batch_size, 1), generator=draws)
    batch = tokens[starts[RANK] + torch.arange(args.length)].to(args.device)
    return model(batch, labels=batch, use_cache=False).loss


@torch.no_grad()
def held_out_loss(model, tokens, args):
    model.eval()
    loss = torch.stack([loss_on(model, tokens, step, args) for step in range(4)]).mean()
    model.train()
    if WORLD > 1:
        dist.all_reduce(loss)
    return loss.item() / WORLD


def describe_memory(model, device):
    per_parameter = 16 / 2**20  # a weight, its gradient and AdamW's two moments, in MiB
    whole = per_parameter * sum(param.numel() for param in model.parameters())
    share = per_parameter * sum(param.to_local().numel() for param in model.parameters())
    if hasattr(module := torch.get_device_module(device), "max_memory_allocated"):
        peak = f"{module.max_memory_allocated(device) / 2**20:.0f} MiB on {device}"
    else:
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            2**20 if sys.platform == "darwin" else 2**10
        )
        peak = f"{resident:.0f} MiB resident, with libraries and the pages that ranks share"
    return f"{share:.0f} of the {whole:.0f} MiB of weights, gradients and optimizer state. Peak: {peak}."


def main(args):
    text = read_text(args.text)
    torch.manual_seed(0)
    model, tokenizer, rate = load_model(args.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < 10 * args.length:
        sys.exit(f"The text has {len(tokens)} tokens, and --length {args.length} needs {10 * args.length}.")
    if args.length > (longest := getattr(model.config, "max_position_embeddings", args.length)):
        sys.exit(f"--length is {args.length}, and this model takes {longest} tokens at most.")
    training, held_out = tokens.tensor_split([len(tokens) * 9 // 10])

    fully_shard(model, policy="auto", device_id=args.device, cpu_offload=args.offload)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr or rate, fused=True)
    torch.manual_seed(RANK)  # each rank's own dropout
    done = 0
    if args.resume:
        done = load_checkpoint(args.out / "checkpoint", model, optimizer).extra["step"]
        optimizer.param_groups[0]["lr"] = args.lr or optimizer.param_groups[0]["lr"]
        say(f"Resumed after step {done} of {args.steps}.")

    before = held_out_loss(model, held_out, args)
    bar = tqdm(range(done + 1, args.steps + 1), initial=done, total=args.steps, unit="step", disable=RANK > 0)
    start = time.perf_counter()
    for step in bar:
        loss = loss_on(model, training, step, args)
        loss.backward()
        clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        speed = (step - done) * WORLD * args.batch_size * args.length / (time.perf_counter() - start)
        bar.set_postfix_str(f"loss {loss.item():.3f}, {speed:.0f} tokens/s", refresh=False)
        if step % args.save_every == 0 or step == args.steps:
            save_checkpoint(args.out / "checkpoint", model, optimizer, extra={"step": step})
    say(f"Memory per rank: {describe_memory(model, args.device)}")
    say(f"Held-out loss: {before:.3f} before, {held_out_loss(model, held_out, args):.3f} after.")

    weights = full_state_dict(model)
    if RANK == 0:
        model.save_pretrained(args.out / "model", state_dict=weights)
        tokenizer.save_pretrained(args.out / "model")
        say(f"Wrote {args.out / 'model'}. A sample from it, loaded by plain transformers:\n")
        plain, prompt = AutoModelForCausalLM.from_pretrained(args.out / "model"), held_out[None, :8]
        sample = plain.generate(
            prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=48, do_sample=True
        )
        say(tokenizer.decode(sample[0]))


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", type=Path, help="default: the language reference that ships with Python")
    parser.add_argument(
        "--model", help=f"a name on the Hugging Face hub or a folder (default: {DEFAULT_MODEL})"
    )
    parser.add_argument("--out", type=Path, default=Path("out/finetune"), help="default: %(default)s")
    parser.add_argument("--resume", action="store_true", help="go on from OUT/checkpoint, up to --steps")
    parser.add_argument("--offload", action="store_true", help="keep weights and optimizer in host memory")
    parser.add_argument("--steps", type=int, default=30, help="in all (default: %(default)s)")
    parser.add_argument("--save-every", type=int, default=20, help="steps (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=2, help="for each rank (default: %(default)s)")
    parser.add_argument("--length", type=int, default=128, help="tokens a sequence (default: %(default)s)")
    parser.add_argument("--lr", type=float, help="default: 1e-4, or 2e-3 from scratch")
    args = parser.parse_args()
    if min(args.steps, args.save_every, args.batch_size, args.length - 1) < 1 or not (args.lr or 0) >= 0:
        parser.error("--steps, --save-every, --batch-size and --lr must be above 0, and --length above 1")
    return args


if __name__ == "__main__":
    args = parse_arguments()
    sys.stdout.reconfigure(errors="replace")  # The sample may hold any character.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    args.device = torch.device("cpu")
    if (count := torch.accelerator.device_count()) >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        kind = torch.accelerator.current_accelerator().type
        args.device = torch.device(kind, int(os.environ.get("LOCAL_RANK", 0)))
        torch.accelerator.set_device_index(args.device.index)
    elif count:
        say(f"Using the CPU, since each rank needs a GPU of its own. Try --nproc-per-node {count}.")
    try:
        main(args)  # fully_shard starts the process group from torchrun's variables
    except CheckpointError as error:
        sys.exit(str(error))
    if dist.is_initialized():
        dist.destroy_process_group()
