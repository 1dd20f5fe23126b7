"""QLoRA beside FSDP2 on two CPU ranks: step time, and peak memory from before the model is loaded.

It needs bitsandbytes, PEFT and transformers. All contenders load the same files into NF4 with double
quantization, and train adapters of rank 16 on all linear layers, on 32 tokens a rank. FSDP2 gets the model
from transformers, with the float storage that it needs. `llama` has 317M random weights.

The process's memory is measured as in compare.py. For ours over collectives, a run of its own also gives the
most that torch's allocator hands out while loading, which leaves out the holes in the heap.
"""

import os

os.environ["USE_HUB_KERNELS"] = "NO"  # bitsandbytes would fetch a kernel for evaluation, which is not used.

import gc
import statistics
import sys
import tempfile
import time

import bitsandbytes  # noqa: F401  before the ranks are forked, so that it is not their memory
import peft
import planner
import torch
import torch.distributed as dist
import transformers as hf
from common.comparison import timed, wrong_losses
from common.ranks import MIB, Ranks
from common.report import add_names, parser_for, positive, progress, report
from huggingface_hub import snapshot_download
from torch.distributed import fsdp

import composable_fsdp.integrations.peft  # noqa: F401
from composable_fsdp import plan
from composable_fsdp.integrations.transformers import from_pretrained

WORLD, RANK, TOKENS = 2, 16, 32
CONTENDERS = ["ours", "ours-wire", "ours-cache", "fsdp2"]
SIZES = {
    "llama": {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 24, "vocab_size": 4096},
    "tiny": {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 64},
}
COLUMNS = {
    "workload": ("model", ""),
    "contender": ("contender", ""),
    "ms": ("ms a step", ".0f"),
    "speed_vs_fsdp2": ("speed / FSDP2", ".2f"),
    "mib": ("process MiB", ".0f"),
    "memory_vs_fsdp2": ("process / FSDP2", ".2f"),
    "loading_process_mib": ("loading: process", ".0f"),
    "loading_mib": ("loading: tensors", ".0f"),
    "stored_mib": ("stored MiB", ".1f"),
    "loss": ("loss", ".5f"),
}
PLAN_COLUMNS = {
    "workload": ("model", ""),
    "share_mib": ("quantized MiB / ranks", ".1f"),
    "allowed_mib": ("that + 2 blocks in float32", ".0f"),
    "planned_mib": ("planned MiB", ".1f"),
    "measured_mib": ("measured MiB", ".1f"),
    "error": ("error", "+.1%"),
}


def four_bits(storage=torch.uint8):
    return hf.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_quant_storage=storage,
    )


def load_whole(folder, storage=torch.uint8):
    options = {"quantization_config": four_bits(storage), "dtype": torch.float32, "device_map": "cpu"}
    return hf.AutoModelForCausalLM.from_pretrained(folder, **options)


def adapted(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, target_modules="all-linear")
    return peft.get_peft_model(model, config).train()


def batch_for(model, seed):
    ids = torch.randint(model.config.vocab_size, (1, TOKENS), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids, "use_cache": False}


class Trainer:
    """One rank's side of a trial."""

    def __init__(self, contender, folder):
        self.contender = contender
        os.environ["COMPOSABLE_FSDP_TRANSPORT"] = "auto" if contender == "ours" else "collectives"
        if contender == "fsdp2":
            self.model = load_whole(folder, torch.float32)
        else:
            options = {"quantization_config": four_bits(), "weight_cache": (contender == "ours-cache") << 40}
            self.model = from_pretrained(hf.AutoModelForCausalLM, folder, **options)

    def adapt(self):
        """Returns the bytes that this rank stores of the frozen model."""
        blocks, self.model = self.model.model.layers, adapted(self.model)
        for module in (*blocks, self.model) if self.contender == "fsdp2" else ():
            fsdp.fully_shard(module)
        params = list(self.model.parameters())
        self.optimizer = torch.optim.AdamW([p for p in params if p.requires_grad], lr=1e-4, fused=True)
        stored = sum(param.to_local().nbytes for param in params if not param.requires_grad)
        scales = (getattr(module, "quant_state", None) for module in self.model.modules())
        return stored + sum(tensor_bytes(state.as_dict(packed=True)) for state in scales if state)

    def train(self, steps):
        times, batch = [], batch_for(self.model, dist.get_rank())
        for _ in range(steps):
            start = time.perf_counter()
            (loss := self.model(**batch).loss).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            times.append(1000 * (time.perf_counter() - start))
        return times, loss.item()


def tensor_bytes(state):
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in state.values()}.values())


def trial(contender, folder):
    with Ranks(WORLD) as ranks:
        ranks.call(Trainer, contender, folder, watch=True)
        loading = ranks.peak_mib
        stored = max(ranks.call("adapt", watch=True))
        ranks.call("train", 3, watch=True)
        sizes = {"mib": ranks.peak_mib, "loading_process_mib": loading, "stored_mib": stored / MIB}
        return timed(ranks, 5) | sizes


def tensors_in_loading(folder):
    def load():
        with planner.only_memory_recorded("loading"):
            Trainer("ours-wire", folder)

    return planner.allocator_levels(load)[1]("loading") / MIB


def sizes_and_peak(folder):
    """The quantized model's bytes, those of a block in float32, and the planned and the measured peak."""
    os.environ["COMPOSABLE_FSDP_TRANSPORT"] = "collectives"
    model = load_whole(folder)
    with torch.device("meta"):
        blank = hf.AutoModelForCausalLM.from_config(
            hf.AutoConfig.from_pretrained(folder), dtype=torch.float32
        )
    batch, size = batch_for(model, 0), tensor_bytes(model.state_dict())
    options = {"lora_rank": RANK, "quantize": "nf4", "device": "cpu", "example_inputs": batch}
    planned = plan(blank, world_size=WORLD, **options).peak_bytes
    block = sum(param.nbytes for param in blank.model.layers[0].parameters())
    return size, block, planned, planner.measure(adapted(model), batch, {})["peak"]


def make_model(name, folder):
    if name == "smollm2":
        return snapshot_download(
            "HuggingFaceTB/SmolLM2-135M", allow_patterns=["config.json", "*.safetensors"]
        )
    torch.manual_seed(0)
    hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES[name], num_attention_heads=8)).bfloat16().save_pretrained(
        folder
    )
    return folder


def compare(name, contenders, rounds):
    with tempfile.TemporaryDirectory() as scratch:
        with Ranks(1, "none") as helper:
            (folder,) = helper.call(make_model, name, scratch)
        trials = {contender: [] for contender in contenders}
        for number in range(rounds):
            for contender in contenders[:: -1 if number % 2 else 1]:
                progress(f"{name}, round {number + 1} of {rounds}: {contender}")
                trials[contender].append(trial(contender, folder))
        rows = {
            contender: {key: statistics.median(each[key] for each in found) for key in found[0]}
            for contender, found in trials.items()
        }
        if "ours-wire" in rows:
            with Ranks(WORLD) as ranks:
                rows["ours-wire"]["loading_mib"] = max(ranks.call(tensors_in_loading, folder))
        with Ranks(WORLD) as ranks:
            size, block, planned, measured = ranks.call(sizes_and_peak, folder)[0]
    for contender, row in rows.items():
        row |= {"workload": name, "contender": contender}
        if peer := rows.get("fsdp2"):
            row |= {"speed_vs_fsdp2": peer["ms"] / row["ms"], "memory_vs_fsdp2": row["mib"] / peer["mib"]}
    sizes = {"share_mib": size / WORLD / MIB, "allowed_mib": (size / WORLD + 2 * block) / MIB}
    peaks = {"planned_mib": planned / MIB, "measured_mib": measured / MIB, "error": planned / measured - 1}
    return list(rows.values()), {"workload": name, **sizes, **peaks}


def main():
    parser = parser_for(__doc__)
    add_names(parser, "--workloads", ["smollm2", "llama"], ["smollm2", "llama"])
    add_names(parser, "--contenders", CONTENDERS, CONTENDERS)
    parser.add_argument("--rounds", type=positive, default=3, help="default: %(default)s")
    args = parser.parse_args()
    hf.logging.disable_progress_bar()
    hf.LlamaForCausalLM  # noqa: B018  imports the model's code before the ranks are forked
    gc.freeze()  # or a rank's first collection would copy the pages of all the libraries
    results = [
        compare(name, args.contenders, args.rounds) for name in (["tiny"] if args.tiny else args.workloads)
    ]
    plans = [peaks for _, peaks in results], PLAN_COLUMNS
    report(args, [row for rows, _ in results for row in rows], COLUMNS, more={"plans": plans})
    sys.exit("\n".join(fault for rows, _ in results for fault in wrong_losses(rows, 1e-3)) or None)


if __name__ == "__main__":
    main()
