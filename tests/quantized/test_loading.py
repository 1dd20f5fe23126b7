"""`from_pretrained` with quantization, and PEFT on its result, against transformers' own in one process."""

import operator
import warnings
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from integrations.architectures import ARCHITECTURES
from integrations.launch import as_under_torchrun
from quantized.test_weights import trained, unrepacked
from support.device import here, on_accelerator
from torch.testing import assert_close
from torchao.quantization import Int8WeightOnlyConfig

from composable_fsdp import CheckpointError, ShardingError
from composable_fsdp._quantized.packing import Packing
from composable_fsdp._runtime.setup import storing
from composable_fsdp._runtime.units.param import managed_of
from composable_fsdp.integrations.peft import iter_full_state, save_adapter
from composable_fsdp.integrations.transformers import ShardedTrainer, from_pretrained, save_pretrained
from composable_fsdp.testing import whole

CAUSAL = hf.AutoModelForCausalLM
CONFIGS = {
    # The plain model is quantized on the CPU, which rounds the scales in a way of its own.
    "nf4": lambda: hf.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=not on_accelerator()
    ),
    "int8": lambda: hf.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0),
    "torchao": lambda: hf.TorchAoConfig(Int8WeightOnlyConfig()),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    ARCHITECTURES["llama"].build(hidden_size=64, intermediate_size=128).save_pretrained(folder / "llama")
    ARCHITECTURES["gpt2"].build().save_pretrained(folder / "gpt2")
    return folder


def theirs(folder, kind=None, **options):
    """transformers loads only onto the devices that bitsandbytes knows, so it is moved afterwards."""
    options |= {"quantization_config": CONFIGS[kind]()} if kind else {}
    model = CAUSAL.from_pretrained(folder, device_map="cpu", **options).to(here())
    for weight in (param for param in model.parameters() if hasattr(param, "SCB")):
        weight.CB, weight.SCB = weight.data, weight.SCB.to(here())
    return unrepacked(model)


def ours(folder, kind=None, **options):
    options |= {"device_id": here()} if on_accelerator() else {}
    return from_pretrained(CAUSAL, folder, quantization_config=kind and CONFIGS[kind](), **options)


def tokens(model):
    return torch.arange(3, 15).view(2, 6).to(model.device)


def assert_same_logits(model, plain, **tolerances):
    with torch.no_grad():
        assert_close(*(each(tokens(each), use_cache=False).logits for each in (model, plain)), **tolerances)


def load_and_save(base, kind, folder):
    store, most = storing.store, 0

    def count_wholes(allocation, uninitialized):
        nonlocal most
        found = [param for param in models[0].parameters() if not param.is_meta and Packing.of(param)]
        most = max(most, len(found))
        return store(allocation, uninitialized)

    models, build = [], CAUSAL.from_config
    with (
        mock.patch.object(storing, "store", count_wholes),
        mock.patch.object(CAUSAL, "from_config", lambda *a, **k: models.append(build(*a, **k)) or models[0]),
    ):
        model = ours(base, kind)
    plain = theirs(base, kind)
    assert 0 < most <= sum(bool(Packing.of(param)) for param in plain.parameters()) / 2
    assert trained(model).keys() == {name for name, param in trained(plain).items() if not Packing.of(param)}
    assert_same_logits(model, plain)
    save_pretrained(model, folder, max_shard_bytes=1)
    assert_same_logits(model, theirs(folder))
    assert_same_logits(ours(folder), plain)


@pytest.mark.parametrize(("base", "kind"), [("llama", "nf4"), ("gpt2", "int8"), ("llama", "torchao")])
def test_it_quantizes_a_unit_at_a_time_and_loads_what_is_quantized(ranks, bases, tmp_path, base, kind):
    ranks(load_and_save, bases / base, kind, tmp_path)


def fine_tune(base, kind, dora, folder):
    warnings.filterwarnings("ignore", "(Unm|M)erge lora module to")
    warnings.filterwarnings("ignore", "MatMul8bitLt: inputs will be cast")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", use_dora=dora)
    models = []
    for load in (theirs, ours):
        model = peft.prepare_model_for_kbit_training(
            load(base, kind), activation_checkpointing_kwargs={"use_reentrant": False}
        )
        frozen = {param: (managed := managed_of(param)) and managed.bucket for param in model.parameters()}
        torch.manual_seed(0)
        model = peft.get_peft_model(model, lora).train()
        with torch.no_grad():
            for number, (name, param) in enumerate(trained(model).items()):
                if "lora_A" in name:  # The same on any device.
                    param.copy_(torch.arange(param.numel()).add(number).sin().view(param.shape) / 8)
        optimizer, params = torch.optim.SGD(trained(model).values(), 0.5), list(model.parameters())
        # int8 rounds the activations too, so the last bit of another batch's product would show.
        mine = tokens(model).chunk(2)[dist.get_rank()] if models and kind != "int8" else tokens(model)
        for _ in range(3):
            model(mine, labels=mine, use_cache=False).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        models.append(model)
    assert all(map(operator.is_, params, model.parameters()))
    assert all(managed_of(p).bucket is bucket for p, bucket in frozen.items() if p.dtype == torch.uint8)
    assert_close(
        *({name: whole(p) for name, p in trained(each).items()} for each in models), atol=2e-4, rtol=0
    )
    with pytest.raises(ShardingError, match="merging would round the adapters away"):
        iter_full_state(model)
    save_adapter(model, folder)
    assert_same_logits(
        peft.PeftModel.from_pretrained(ours(base, kind), folder, torch_device="cpu"), model.eval()
    )
    merged = [each.eval().merge_and_unload() for each in models]
    assert_same_logits(merged[1], unrepacked(merged[0]), atol=1e-2, rtol=0)
    assert_close(*(each.generate(tokens(each)[:1], max_new_tokens=3, do_sample=False) for each in merged))


@pytest.mark.transports("collectives", "simulated")
@pytest.mark.parametrize(
    ("kind", "dora"), [("nf4", False), ("nf4", True), ("int8", False), ("torchao", False)]
)
def test_peft_adapts_trains_saves_and_merges_it(ranks, bases, tmp_path, kind, dora):
    ranks(fine_tune, bases / "llama", kind, dora, tmp_path)


def merge_in_bfloat16(base):
    warnings.filterwarnings("ignore", "Merge lora module to")
    merged = []
    for load in (theirs, ours):
        model = load(base, "nf4", dtype=torch.bfloat16)
        torch.manual_seed(0)
        lora = peft.LoraConfig(target_modules=["c_attn"], init_lora_weights=False, lora_alpha=64)
        merged.append(peft.get_peft_model(model, lora).merge_and_unload())
    assert_same_logits(*merged, atol=2e-2, rtol=0)
    assert merged[1].lm_head.weight is merged[1].transformer.wte.weight


@pytest.mark.cpu_only(reason="the adapters are drawn on the device")
def test_adapters_merge_into_a_tied_model_in_bfloat16(wire, bases):
    wire(merge_in_bfloat16, bases / "gpt2")


def train_and_resume(base, folder):
    as_under_torchrun()
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(96).remainder(29).view(16, 6)]

    def run(name, **options):
        arguments = hf.TrainingArguments(
            folder / name,
            use_cpu=True,
            max_steps=4,
            save_steps=2,
            optim="adamw_bnb_8bit",
            learning_rate=1e-2,
            per_device_train_batch_size=2,
            report_to=[],
            disable_tqdm=True,
        )
        torch.manual_seed(0)
        model = peft.prepare_model_for_kbit_training(ours(base, "nf4"), use_gradient_checkpointing=False)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=64))
        ShardedTrainer(model, arguments, train_dataset=rows).train(**options)
        return {name: whole(param) for name, param in trained(model).items()}

    unbroken = run("unbroken")
    assert all(weight.any() for weight in unbroken.values())
    dist.barrier()
    resumed = run("resumed", resume_from_checkpoint=folder / "unbroken" / "checkpoint-2")
    assert_close(resumed, unbroken, atol=0, rtol=0)


@pytest.mark.cpu_only(reason="the Trainer does not know the simulated device")
def test_the_trainer_resumes_qlora_with_an_8_bit_optimizer(ranks, bases, tmp_path):
    ranks(train_and_resume, bases / "llama", tmp_path)


def refusals(base):
    wider = hf.AutoConfig.from_pretrained(base, intermediate_size=256)
    deeper = hf.AutoConfig.from_pretrained(base, num_hidden_layers=9)
    other = hf.AutoConfig.from_pretrained(base)
    other.quantization_config = {"quant_method": "awq"}
    for options, error, message in (
        ({"config": wider}, CheckpointError, r"gate_proj.weight has shape \(128, 64\)"),
        ({"config": deeper}, CheckpointError, "A new layer can't be quantized"),
        ({"config": other}, ShardingError, "quantized with awq"),
        ({"distributed_config": {"tp_size": 2}}, ShardingError, "tensor or expert parallelism"),
    ):
        with pytest.raises(error, match=message):
            ours(base, "nf4", **options)
    with pytest.raises(ShardingError, match="quantization_config must be"):
        from_pretrained(CAUSAL, base, quantization_config="nf4")
    with pytest.raises(ShardingError, match="save_pretrained"):
        ours(base, "nf4").save_pretrained(base / f"bytes-{dist.get_rank()}")


@pytest.mark.cpu_only(reason="no device takes part")
def test_what_cannot_be_loaded_is_named(wire, bases):
    wire(refusals, bases / "llama")
