"""Real Hugging Face architectures, tiny and built from configs, each with a random batch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers as hf

VOCABULARY = 37
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_STACK = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**_TOKENS, **_STACK, "num_key_value_heads": 1}


def tokens(rows=2, length=6):
    return torch.randint(3, VOCABULARY, (rows, length))


def text():
    ids = tokens()
    return {"input_ids": ids, "labels": ids}


def images():
    return {"pixel_values": torch.randn(3, 3, 16, 16), "labels": torch.randint(2, (3,))}


@dataclass(frozen=True)
class Architecture:
    model: str
    config: dict
    batch: Callable = text

    def build(self, **changes):
        kind = getattr(hf, self.model)
        return kind(kind.config_class(**self.config | changes)).train()


ARCHITECTURES = {
    "gpt2": Architecture(
        "GPT2LMHeadModel", {**_TOKENS, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
    ),
    "llama": Architecture("LlamaForCausalLM", DECODER),
    "mixtral": Architecture(
        "MixtralForCausalLM", {**DECODER, "hidden_size": 16, "intermediate_size": 24, "num_local_experts": 5}
    ),
    "t5": Architecture(
        "T5ForConditionalGeneration",
        {
            **_TOKENS,
            "d_model": 16,
            "d_kv": 8,
            "d_ff": 22,
            "num_layers": 2,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        },
    ),
    "bert": Architecture("BertForMaskedLM", {**_TOKENS, **_STACK, "max_position_embeddings": 32}),
    "vit": Architecture("ViTForImageClassification", {**_STACK, "image_size": 16, "patch_size": 8}, images),
    "beit": Architecture("BeitForImageClassification", {**_STACK, "image_size": 16, "patch_size": 8}, images),
    "resnet": Architecture(
        "ResNetForImageClassification",
        {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [2, 1], "layer_type": "basic"},
        images,
    ),
}
