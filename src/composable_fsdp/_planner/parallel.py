"""Shrinks a model's copy to what the first of its tensor-parallel ranks has."""

import functools
import math
import re
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._errors import ShardingError
from .._torch.modules import parameters_of


class _Style(NamedTuple):
    dim: int
    """The dimension along which a weight is cut. A bias follows only a cut of the outputs."""
    full_activations: bool = False
    by_heads: bool = False
    """Whether ranks keep copies of a head rather than cut it."""


_STYLES = {
    **dict.fromkeys(("colwise", "packed_colwise"), _Style(-2)),
    **dict.fromkeys(("rowwise", "packed_rowwise"), _Style(-1)),
    **dict.fromkeys(("colwise_gather_output", "colwise_rep"), _Style(-2, full_activations=True)),
    **dict.fromkeys(("rowwise_split_input", "rowwise_rep"), _Style(-1, full_activations=True)),
    "unit_colwise": _Style(-2, by_heads=True),
    "unit_rowwise": _Style(-1, by_heads=True),
    "embedding_rowwise": _Style(0),
    "embedding_colwise": _Style(1, full_activations=True),
}
"""By transformers' names. Its other styles cut no weight."""


def shrink(model: Any, ranks: int) -> list[str]:
    """Returns notes on what was assumed."""
    plan, cut = getattr(model, "tp_plan", None) or {}, set[int]()
    for path, module in model.named_modules():
        own = {key: param for key, param in parameters_of(module).items() if param is not None}
        styles = {key: _style_of(plan, path, key, module) for key in own}
        for key, style in styles.items():
            if style and key != "bias" and own[key].ndim > 1:
                _shrink(module, own[key], style, _pieces(model, path, own[key], style, ranks), cut)
    if not cut:
        raise ShardingError("tensor_parallel needs a tp_plan or Linear layers to divide, and it has neither.")
    unplanned = "The model has no tp_plan, so each Linear and Embedding is divided, and no activation is."
    return ["What tensor parallelism itself sends and buffers is not counted.", *[unplanned] * (not plan)]


def _style_of(plan: dict[str, str], path: str, key: str, module: nn.Module) -> _Style | None:
    if not plan:
        kinds = {nn.Linear: "colwise_gather_output", nn.Embedding: "embedding_rowwise"}
        return next((_STYLES[name] for kind, name in kinds.items() if isinstance(module, kind)), None)
    pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", path)
    return _STYLES.get(plan.get(f"{pattern}.{key}") or plan.get(pattern) or "")


def _pieces(model: Any, path: str, weight: Tensor, style: _Style, ranks: int) -> int:
    if not style.by_heads:
        return ranks
    # Layers may differ in the size of their heads, and then the config gives none.
    if not (head := getattr(model.get_submodule(path.rpartition(".")[0]), "head_dim", None)):
        config = model.config.get_text_config()
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return math.gcd(weight.shape[style.dim] // head, ranks)


def _shrink(module: nn.Module, weight: Tensor, style: _Style, pieces: int, cut: set[int]) -> None:
    """`cut` has the identities of the weights that are done, since some are tied."""
    bias = parameters_of(module).get("bias") if style.dim == -2 else None
    for param, dim in ((weight, style.dim), (bias, 0)):
        if param is not None and id(param) not in cut:
            cut.add(id(param))
            param.data = param.data.chunk(pieces, dim)[0].clone()
    if isinstance(module, nn.Embedding):
        module.padding_idx = None
    if style.full_activations and style.dim == -1:
        module.register_forward_pre_hook(functools.partial(_own_inputs, weight.shape[-1]))
    elif style.full_activations:
        width = module.embedding_dim if isinstance(module, nn.Embedding) else module.out_features
        module.register_forward_hook(functools.partial(_gathered, width))


def _own_inputs(width: int, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return args[0][..., :width], *args[1:]


def _gathered(width: Any, module: nn.Module, args: Any, output: Tensor) -> Tensor:
    return nn.functional.pad(output, (0, width - output.shape[-1]))
