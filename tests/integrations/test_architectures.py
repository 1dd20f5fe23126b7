"""Real architectures, held against one plain process."""

import contextlib
import functools
import warnings

import pytest
import torch
from integrations.architectures import ARCHITECTURES, tokens

from composable_fsdp import MixedPrecision, fully_shard, join
from composable_fsdp.testing import Twins, whole

shard = functools.partial(fully_shard, policy="auto")


def build(name, reentrant):
    model = ARCHITECTURES[name].build()
    if reentrant is not None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # newer releases have another name for it
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            assert model.is_gradient_checkpointing
    return model


def train(name, reentrant=None):
    twins = Twins(functools.partial(build, name, reentrant), shard)
    twins.train(lambda model, rank: model(**ARCHITECTURES[name].batch()).loss.backward())


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_trains_as_in_one_process(ranks, name):
    ranks(train, name)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "t5", "mixtral"])
def test_gradient_checkpointing_changes_nothing(ranks, name, reentrant):
    ranks(train, name, reentrant)


def recompute_in_bfloat16(name):
    def gradients(reentrant):
        torch.manual_seed(0)
        model = shard(build(name, reentrant), mixed_precision=MixedPrecision(param_dtype=torch.bfloat16))
        model(**ARCHITECTURES[name].batch()).loss.backward()
        return [whole(param.grad) for param in model.parameters()]

    torch.testing.assert_close(gradients(False), gradients(None), rtol=0, atol=0)


def test_layers_with_weights_of_their_own_are_recomputed_in_bfloat16(ranks):
    ranks(recompute_in_bfloat16, "beit")


def compare_in_bfloat16(name):
    architecture = ARCHITECTURES[name]
    twins = Twins(
        architecture.build,
        functools.partial(shard, mixed_precision=MixedPrecision(param_dtype=torch.bfloat16)),
    )

    def work(model, rank):
        output = model.eval()(**architecture.batch())
        output.loss.backward()
        return output.logits

    want, got = twins.run(work)
    assert got.dtype == torch.bfloat16
    torch.testing.assert_close(got.float(), want, rtol=0, atol=0.03 * want.abs().max().item())
    # Gradients drift further than that from float32's, so they are held against plain bfloat16 weights.
    twins.zero_grad()
    for param in twins.reference.parameters():
        param.data = param.data.bfloat16()
    twins.run(work)
    for plain, ours in zip(*(model.parameters() for model in twins), strict=True):
        assert ours.grad.dtype == torch.float32
        want = plain.grad.float()
        torch.testing.assert_close(whole(ours.grad), want, rtol=0, atol=0.01 * want.abs().max().item())


@pytest.mark.parametrize("name", ["llama", "bert", "vit"])
def test_computes_in_bfloat16(ranks, name):
    ranks(compare_in_bfloat16, name)


def generate(name, joined, weight_cache=0):
    architecture = ARCHITECTURES[name]
    twins = Twins(architecture.build, functools.partial(shard, weight_cache=weight_cache))

    def decode(model, rank):
        lengths = {"min_new_tokens": 2 + 3 * rank, "max_new_tokens": 2 + 3 * rank}
        with join(model) if joined else contextlib.nullcontext():
            options = {"synced_gpus": False} if joined else {}
            prompts = [tokens() for _ in range(1 + rank * joined)]
            return [model.eval().generate(prompt, **lengths, **options).tolist() for prompt in prompts]

    for _ in range(2 if weight_cache else 1):  # the second time with what a step has made of the weights
        want, got = twins.run(decode)
        assert got == want
        twins.train(lambda model, rank: model.train()(**architecture.batch()).loss.backward(), steps=1)


@pytest.mark.parametrize(("name", "joined"), [("llama", False), ("t5", False), ("t5", True), ("llama", True)])
def test_ranks_generate_different_lengths(ranks, name, joined):
    ranks(generate, name, joined)


@pytest.mark.parametrize(("name", "joined", "size"), [("llama", False, "1MiB"), ("t5", True, "16KiB")])
def test_ranks_generate_with_a_weight_cache(wire, name, joined, size):
    wire(generate, name, joined, size)
