"""`consolidate` of a QLoRA run."""

import peft
import torch
import transformers as hf
from integrations.architectures import ARCHITECTURES
from safetensors.torch import load_file

from composable_fsdp import save_checkpoint
from composable_fsdp._cli import main
from composable_fsdp.integrations.peft import save_adapter
from composable_fsdp.integrations.transformers import from_pretrained


def save(folder):
    config = hf.BitsAndBytesConfig(load_in_4bit=True)
    base = from_pretrained(hf.AutoModelForCausalLM, folder / "base", quantization_config=config)
    torch.manual_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, init_lora_weights=False))
    save_checkpoint(folder / "run", model)
    save_adapter(model, folder / "own")


def test_the_adapter_is_written_and_a_merge_is_refused(wire, tmp_path, capsys):
    ARCHITECTURES["llama"].build(hidden_size=64, intermediate_size=128).save_pretrained(tmp_path / "base")
    wire(save, tmp_path)
    assert main(["consolidate", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    got, want = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("out", "own"))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert peft.PeftConfig.from_pretrained(tmp_path / "out") == peft.PeftConfig.from_pretrained(
        tmp_path / "own"
    )
    assert main(["consolidate", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge"]) == 1
    assert "merging would round the adapter away" in capsys.readouterr().err
