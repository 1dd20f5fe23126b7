"""Hugging Face models, PEFT and `torch.compile` beside an accelerator, each held against the CPU."""

import warnings

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from integrations.architectures import ARCHITECTURES, text
from integrations.launch import allow_the_compilers_warnings
from support.device import here
from support.models import Stack, backward, by_block
from torch._dynamo.testing import CompileCounterWithBackend

from composable_fsdp import clip_grad_norm_, full_state_dict
from composable_fsdp.integrations.peft import save_adapter
from composable_fsdp.integrations.transformers import from_pretrained
from composable_fsdp.testing import Twins


def fine_tune(folder, name, **options):
    torch.manual_seed(0)
    model = from_pretrained(hf.AutoModelForCausalLM, folder / "base", **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # newer releases have another name for it
        model.gradient_checkpointing_enable()
    if name == "lora":
        model = peft.get_peft_model(
            model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        )
    optimizer = torch.optim.SGD(
        [param for param in model.train().parameters() if param.requires_grad], lr=0.5
    )
    torch.manual_seed(dist.get_rank())
    for _ in range(4):
        model(**text(), use_cache=False).loss.backward()
        clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    prompt = torch.tensor([[5, 6]]).to(model.device)
    words = model.eval().generate(prompt, max_new_tokens=3, do_sample=False).tolist()
    if name == "lora":
        save_adapter(model, folder / "adapter")
    return dict(full_state_dict(model, rank0_only=False)), words


@pytest.mark.parametrize("offload", [False, True], ids=["resident", "offloaded"])
@pytest.mark.parametrize("name", ["whole", "lora"])
def test_a_pretrained_model_is_fine_tuned_as_on_the_cpu(accelerated, tmp_path, name, offload):
    def run():
        with torch.device("cpu"):
            want = fine_tune(tmp_path, name, device_id="cpu")
            got = fine_tune(tmp_path, name, device_id=here(), cpu_offload=offload)
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)

    torch.manual_seed(0)
    ARCHITECTURES["llama"].build().save_pretrained(tmp_path / "base")
    accelerated(run)


def compiled(what, offload):
    allow_the_compilers_warnings()
    torch.compiler.reset()
    compiles = CompileCounterWithBackend("aot_eager")
    twins = Twins(Stack, by_block(cpu_offload=offload))
    call = torch.compile(twins.model, backend=compiles) if what == "model" else twins.model
    for block in twins.model.blocks if what == "blocks" else ():
        block.compile(backend=compiles, fullgraph=True)
    for block in twins.model.blocks if what == "forwards" else ():
        block.forward = torch.compile(block.forward, backend=compiles, fullgraph=True)

    def work(model, rank):
        backward(call if model is twins.model else model)

    twins.train(work, steps=1)
    with torch.compiler.set_stance("fail_on_recompile"):
        twins.train(work, steps=4)
    assert compiles.frame_count


@pytest.mark.parametrize(
    ("what", "offload"), [("blocks", False), ("model", False), ("forwards", False), ("blocks", True)]
)
def test_what_is_compiled_is_compiled_only_once(accelerated, what, offload):
    accelerated(compiled, what, offload)
