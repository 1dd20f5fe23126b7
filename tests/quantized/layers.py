"""Frozen quantized layers of each kind, with an adapter beside each."""

import functools

import bitsandbytes as bnb
import torch
from support.device import here
from torch import nn
from torchao import quantization as ao
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import linear_nf4

WIDTH = 128


def four_bits(**options):
    layer = bnb.nn.Linear4bit(WIDTH, WIDTH, compute_dtype=torch.float32, **{"quant_type": "nf4", **options})
    return layer.to(layer.bias.device)


def eight_bits():
    layer = bnb.nn.Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False, device="cpu")
    return layer.to(here())


def weight_only(config):
    layer = nn.Linear(WIDTH, WIDTH)
    ao.quantize_(layer, getattr(ao, config)())
    return layer


class NF4Linear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(ao.to_nf4(torch.randn(WIDTH, WIDTH) / 16), requires_grad=False)

    def forward(self, x):
        return linear_nf4(x, self.weight)


KINDS = {
    "nf4": four_bits,
    "fp4, plain scales": functools.partial(four_bits, quant_type="fp4", compress_statistics=False),
    "nf4 in bfloat16": functools.partial(four_bits, quant_storage=torch.bfloat16),
    "int8": eight_bits,
    "torchao nf4": NF4Linear,
    "torchao int8": functools.partial(weight_only, "Int8WeightOnlyConfig"),
    "torchao intx": functools.partial(weight_only, "IntxWeightOnlyConfig"),
    "torchao float8": functools.partial(weight_only, "Float8WeightOnlyConfig"),
}


class Adapted(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.base, self.down, self.up = KINDS[kind](), nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)

    def forward(self, x):
        return (self.base(self.base(x)) + self.up(self.down(x))).tanh()


def adapted(kind, depth=3):
    return nn.Sequential(nn.Linear(6, WIDTH), *(Adapted(kind) for _ in range(depth)))
