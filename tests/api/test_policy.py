"""What `policy="auto"` chooses."""

import pytest
import torch
from torch import nn

from composable_fsdp._api.policy import choose


def chosen(model):
    names = {id(module): name for name, module in model.named_modules()}
    return [names[id(module)] for module in choose(model, "auto")]


def numbered(*prefixes, count=2):
    return [f"{prefix}{index}" for prefix in prefixes for index in range(count)]


class Parts(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)


class Block(Parts):
    def __init__(self, width=4, **more):
        super().__init__(up=nn.Linear(width, 8), down=nn.Linear(8, width), norm=nn.LayerNorm(width), **more)


BLOCKS = {
    "gpt2": numbered("transformer.h."),
    "llama": numbered("model.layers."),
    "mixtral": numbered("model.layers."),
    "t5": numbered("encoder.block.", "decoder.block."),
    "bert": numbered("bert.encoder.layer."),
    "vit": numbered("vit.layers."),
    "resnet": [*numbered("resnet.encoder.stages.0.layers."), "resnet.encoder.stages.1.layers.0"],
}


def build(name, **changes):
    architecture = pytest.importorskip("integrations.architectures").ARCHITECTURES[name]
    with torch.device("meta"):
        return architecture.build(**changes)


@pytest.mark.parametrize("name", BLOCKS)
def test_finds_the_blocks_of_real_architectures(name):
    assert chosen(build(name)) == BLOCKS[name]


def test_a_large_vocabulary_or_a_single_layer_changes_nothing():
    assert chosen(build("t5", vocab_size=50_000)) == BLOCKS["t5"]
    assert chosen(build("llama", num_hidden_layers=1)) == ["model.layers.0"]


def test_finds_the_layers_of_torchs_transformer():
    model = nn.Transformer(8, 2, 2, 2, 8, batch_first=True)
    assert chosen(model) == numbered("encoder.layers.", "decoder.layers.")


def test_looks_inside_the_stages_of_a_resnet():
    first, second = nn.Sequential(Block(), Block(shortcut=nn.Linear(4, 4))), nn.Sequential(Block(6))
    model = Parts(stem=nn.Conv2d(3, 4, 1), layer1=first, layer2=second, head=nn.Linear(6, 2))
    assert chosen(model) == ["layer1.0", "layer1.1", "layer2.0"]


def test_experts_stay_with_their_block():
    blocks = [Block(experts=nn.ModuleList(Block() for _ in range(count))) for count in (4, 8)]
    assert chosen(Parts(layers=nn.ModuleList(blocks))) == numbered("layers.")


def test_blocks_need_not_be_in_a_list():
    assert chosen(Parts(embedding=nn.Embedding(99, 4), block0=Block(), block1=Block())) == numbered("block")


def test_a_list_that_has_no_forward_is_never_a_unit():
    pairs = nn.ModuleList(nn.ModuleList([Block(), Block(6)]) for _ in range(2))
    assert chosen(Parts(layers=pairs)) == numbered("layers.0.", "layers.1.")


@pytest.mark.parametrize("depth", [2, 48])
def test_each_layer_of_a_plain_stack_is_a_unit(depth):
    layers = [layer for _ in range(depth) for layer in (nn.Linear(4, 4), nn.LayerNorm(4))]
    assert chosen(nn.Sequential(*layers)) == [str(2 * index) for index in range(depth)]
    named = {f"fc{index}": nn.Linear(4, 4) for index in range(depth)}
    assert sorted(chosen(Parts(**named))) == sorted(named)


def test_without_repetition_size_decides():
    model = Parts(table=nn.Embedding(100, 8), rnn=nn.GRU(8, 8), norm=nn.LayerNorm(8))
    assert sorted(chosen(model)) == ["rnn", "table"]


@pytest.mark.parametrize("model", [nn.Linear(2, 2), nn.ReLU(), nn.Sequential(nn.LazyLinear(2), nn.ReLU())])
def test_a_model_with_nothing_to_split_stays_one_unit(model):
    assert chosen(model) == []
