"""The models and their batches. Weights and data are random and seeded, so nothing is downloaded."""

import importlib
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = 4
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        heads = (
            self.project(self.before_attention(hidden)).unflatten(-1, (3 * self.heads, -1)).transpose(1, 2)
        )
        attended = F.scaled_dot_product_attention(*heads.chunk(3, dim=1), is_causal=True)
        hidden = hidden + self.merge(attended.transpose(1, 2).flatten(2))
        return hidden + self.narrow(F.gelu(self.widen(self.before_mlp(hidden))))


@dataclass(frozen=True, kw_only=True)
class Workload:
    batch: int
    """Examples a rank."""
    steps: int = 3
    """Timed steps a round."""
    bfloat16: bool = False
    zero2: bool = False
    micro_batches: int = 1
    only_norms: bool = False
    """Whether all else is frozen."""
    decodes: int = 0
    """If not 0, a step is this many forwards without gradients."""
    muon: bool = False
    """Whether the blocks' matrices are trained with Muon and nothing else is. Only the optimizer is timed."""
    meta: bool = False
    """Whether the contenders that can do so build the model on the meta device."""
    trainer: ClassVar[type | None] = None
    """What takes the place of `Trainer`."""

    def preload(self) -> None:
        """Import what `build` needs, so that the ranks inherit it."""

    def build(self) -> tuple[nn.Module, type[nn.Module]]:
        """The model, and the class of its units."""
        raise NotImplementedError

    def draw(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Inputs and labels."""
        raise NotImplementedError

    def loss(self, output: Any, labels: Tensor) -> Tensor:
        logits = getattr(output, "logits", output)
        return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())

    def tiny(self) -> "Workload":
        """The same code on a model that takes no time, to check that a benchmark runs."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Transformer(Workload):
    layers: int
    width: int
    tokens: int
    vocabulary: int = 2048

    def build(self) -> tuple[nn.Module, type[nn.Module]]:
        return nn.Sequential(
            nn.Embedding(self.vocabulary, self.width),
            *(Block(self.width) for _ in range(self.layers)),
            nn.Linear(self.width, self.vocabulary, bias=False),
        ), Block

    def draw(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        tokens = torch.randint(self.vocabulary, (self.batch, self.tokens), generator=generator)
        return tokens, tokens

    def tiny(self) -> "Transformer":
        return replace(self, layers=2, width=32, batch=1, tokens=8, vocabulary=64, steps=1)

    def parameters(self) -> int:
        """Counted, not built: the ranks are forked from the process that asks."""
        return self.layers * self.block_parameters() + 2 * self.vocabulary * self.width

    def block_parameters(self) -> int:
        return 12 * self.width**2 + 13 * self.width


@dataclass(frozen=True, kw_only=True)
class GPT2(Transformer):
    """Hugging Face's GPT-2, with its tied embedding. Dropout is off, so that losses can be compared."""

    layers: int = 12
    width: int = 768
    vocabulary: int = 50257
    lora: bool = False

    def preload(self) -> None:
        importlib.import_module("transformers.models.gpt2.modeling_gpt2")
        if self.lora:
            importlib.import_module("peft")

    def build(self) -> tuple[nn.Module, type[nn.Module]]:
        from transformers import GPT2Config, GPT2LMHeadModel

        sizes = {"n_layer": self.layers, "n_embd": self.width, "n_head": max(self.width // 64, 1)}
        dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        ends = dict.fromkeys(["bos_token_id", "eos_token_id"], self.vocabulary - 1)
        config = GPT2Config(vocab_size=self.vocabulary, use_cache=False, **sizes, **dropouts, **ends)
        model = GPT2LMHeadModel(config)
        unit = type(model.transformer.h[0])
        if self.lora:
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))
        return model, unit


@dataclass(frozen=True, kw_only=True)
class ResNet50(Workload):
    pixels: int = 224
    depths: tuple[int, ...] = (3, 4, 6, 3)
    widths: tuple[int, ...] = (256, 512, 1024, 2048)

    def preload(self) -> None:
        importlib.import_module("transformers.models.resnet.modeling_resnet")

    def build(self) -> tuple[nn.Module, type[nn.Module]]:
        from transformers import ResNetConfig, ResNetForImageClassification

        config = ResNetConfig(depths=list(self.depths), hidden_sizes=list(self.widths), num_labels=1000)
        model = ResNetForImageClassification(config)
        return model, type(model.resnet.encoder.stages[0].layers[0])

    def draw(self, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        images = torch.randn(self.batch, 3, self.pixels, self.pixels, generator=generator)
        return images, torch.randint(1000, (self.batch,), generator=generator)

    def tiny(self) -> "ResNet50":
        return replace(self, batch=2, pixels=32, depths=(1, 1), widths=(16, 32), steps=1)


SYNTHETIC = {
    "wide": Transformer(layers=8, width=768, batch=1, tokens=64),  # bound by communication
    "deep": Transformer(layers=48, width=64, batch=1, tokens=16, steps=8),  # bound by the host's overhead
    "busy": Transformer(layers=6, width=384, batch=4, tokens=256),  # bound by compute
    "accumulate": Transformer(layers=8, width=768, batch=1, tokens=32, micro_batches=4),
    "frozen": Transformer(layers=8, width=768, batch=1, tokens=64, only_norms=True),
    "decode": Transformer(layers=8, width=768, batch=1, tokens=1, decodes=8),
}
MUON = {"muon": Transformer(layers=4, width=128, batch=1, tokens=32, muon=True)}
REAL = {
    "gpt2": GPT2(batch=1, tokens=64),
    "gpt2-lora": GPT2(batch=1, tokens=64, lora=True),
    "gpt2-bf16": GPT2(batch=1, tokens=64, bfloat16=True),
    "gpt2-zero2": GPT2(batch=1, tokens=64, zero2=True),
    "resnet50": ResNet50(batch=2),
}
FOR_GPUS = {
    "wide": Transformer(layers=8, width=2048, batch=1, tokens=512, steps=20),
    "deep": Transformer(layers=48, width=256, batch=1, tokens=128, steps=20),
    "busy": Transformer(layers=12, width=1024, batch=8, tokens=1024, steps=20),
    "gpt2": GPT2(batch=4, tokens=1024, steps=20),
    "gpt2-lora": GPT2(batch=4, tokens=1024, lora=True, steps=20),
    "gpt2-bf16": GPT2(batch=4, tokens=1024, bfloat16=True, steps=20),
    "gpt2-zero2": GPT2(batch=4, tokens=1024, zero2=True, steps=20),
    "resnet50": ResNet50(batch=32, steps=20),
}
