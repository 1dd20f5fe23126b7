"""transformers' own plans for tensor and expert parallelism, against its plain model in one process."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from integrations.architectures import DECODER
from integrations.test_examples import EXAMPLES, run
from integrations.test_pretrained import PeakOfNewTensors, assert_equal, tensors_in

from composable_fsdp import ShardingError, clip_grad_norm_, plan
from composable_fsdp.integrations.transformers import from_config, from_pretrained, save_pretrained
from composable_fsdp.testing import whole

SIZES = {**DECODER, "vocab_size": 38, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
EXPERTS = {"num_local_experts": 4, "intermediate_size": 24}
TENSOR = {"fsdp_size": 2, "tp_size": 2}
CASES = {
    "llama": (hf.LlamaConfig, {}, TENSOR),
    "llama, tied": (hf.LlamaConfig, {"tie_word_embeddings": True}, TENSOR),
    "llama, replicated": (hf.LlamaConfig, {}, {"dp_replicate_size": 2, "tp_size": 2}),
    "qwen3": (hf.Qwen3Config, {}, TENSOR),
    "mixtral": (hf.MixtralConfig, EXPERTS, TENSOR),
    "mixtral's experts": (hf.MixtralConfig, EXPERTS, {"fsdp_size": 4, "ep_size": 2}),
    "mixtral's experts and layers": (hf.MixtralConfig, EXPERTS, {**TENSOR, "ep_size": 2}),
}


def save(name, folder, **more):
    kind, changes, meshes = CASES[name]
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(kind(**SIZES | changes | more)).save_pretrained(folder)
    return meshes


def train(source, target, meshes):
    model = from_pretrained(hf.AutoModelForCausalLM, source, distributed_config=meshes).train()
    plain = hf.AutoModelForCausalLM.from_pretrained(source).train()
    assert_equal(model, plain)
    peers, data = meshes.get("tp_size", 1), torch.Generator().manual_seed(0)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, plain)]
    for _ in range(2):
        for optimizer in optimizers:
            optimizer.zero_grad()
        for _ in range(2):
            ids = torch.randint(3, 37, (4, 6), generator=data)
            mine = ids.chunk(4 // peers)[dist.get_rank() // peers]
            model(mine, labels=mine).loss.backward()
            plain(ids, labels=ids).loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        torch.testing.assert_close(clip_grad_norm_(model, 0.5), norm)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(*({k: whole(p) for k, p in m.named_parameters()} for m in (model, plain)))
    save_pretrained(model, target)
    assert_equal(model, hf.AutoModelForCausalLM.from_pretrained(target))


@pytest.mark.transports("collectives")
@pytest.mark.parametrize("name", CASES)
def test_loads_trains_and_saves_as_one_process(ranks, name, tmp_path):
    ranks(train, tmp_path / "in", tmp_path / "out", save(name, tmp_path / "in"), world=4)
    assert tensors_in(tmp_path / "out").keys() == tensors_in(tmp_path / "in").keys()


def peak_share(source, meshes):
    with PeakOfNewTensors() as mode:
        model = from_pretrained(hf.AutoModelForCausalLM, source, distributed_config=meshes)
    return mode.peak / model.num_parameters()


@pytest.mark.parametrize("name", ["llama", "mixtral's experts"])
def test_no_rank_holds_the_whole_model(wire, name, tmp_path):
    meshes = save(name, tmp_path, num_hidden_layers=12, intermediate_size=96)
    assert all(0.25 <= share < 0.5 for share in wire(peak_share, tmp_path, meshes, world=4))


def stored_bytes():
    model = from_config(hf.AutoModelForCausalLM, hf.LlamaConfig(**SIZES), distributed_config=TENSOR)
    return sum(param.to_local().nbytes for param in model.parameters())


def test_the_planner_divides_the_layers_as_transformers_does(wire):
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**SIZES))
    inputs = {"input_ids": torch.ones(2, 6, dtype=torch.long)}
    divided, plain = (
        plan(model, world_size=4, example_inputs=inputs, tensor_parallel=n, device="cpu") for n in (2, 1)
    )
    assert divided.memory.parameters == pytest.approx(wire(stored_bytes, world=4)[0], rel=0.1)
    assert divided.to_dict()["parameters"] == plain.to_dict()["parameters"] == model.num_parameters()
    assert divided.traffic.total < plain.traffic.total / 2


def refused():
    for meshes, options, message in (
        ({"tp_size": 4}, {}, "needs a process group of 4 ranks"),
        ({"pp_size": 2}, {}, "pp_size can't be honoured"),
        ({"tp_size": 2}, {"process_group": dist.group.WORLD}, "neither mesh nor process_group"),
        ("auto", {}, "a DistributedConfig or a dict"),
        ({"tp": 2}, {}, "distributed_config is wrong"),
        ({"fsdp_size": 2, "ep_size": 2}, {}, "LlamaForCausalLM can't be parallelized so"),
    ):
        with pytest.raises(ShardingError, match=message):
            from_config(
                hf.AutoModelForCausalLM, hf.LlamaConfig(**SIZES), distributed_config=meshes, **options
            )


def test_a_config_that_cannot_be_honoured_is_refused(wire):
    wire(refused)


def printed(capture, *arguments):
    with open(capture / str(dist.get_rank()), "w") as file, contextlib.redirect_stdout(file):
        run(*arguments)


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_the_example_reaches_the_loss_of_one_process(wire, name, tmp_path):
    wire(printed, tmp_path, str(EXAMPLES / "parallel.py"), name, world=4)
    first, *_, last = (line.replace(",", "").split() for line in (tmp_path / "0").read_text().splitlines())
    assert (
        float(last[3]) == pytest.approx(float(last[-1]), rel=1e-3) and float(last[3]) < float(first[3]) - 0.5
    )
