"""Hypothesis strategies for module trees and for ways to shard them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor, nn

from .._options import ShardingStrategy

__all__ = ["Tree", "module_trees", "sharding_options"]


@dataclass(frozen=True)
class Tree:
    """The recipe of a model that maps `(batch, Tree.WIDTH)` to the same shape."""

    WIDTH = 5

    hidden: int
    """The rows of this node's own matrices. With 0 they are empty."""
    scalar: bool = False
    frozen: bool = False
    unused: bool = False
    """Whether the node has a parameter that no forward touches."""
    double: bool = False
    tied: bool = False
    """Whether the node shares one weight with all other tied nodes."""
    unit: bool = False
    children: tuple["Tree", ...] = ()

    def build(self) -> nn.Module:
        return _Node(self, nn.Parameter(torch.randn(self.WIDTH, self.WIDTH) / self.WIDTH))

    def units(self, prefix: str = "") -> Iterator[str]:
        """The names of the submodules that are meant to be units, children first."""
        for index, child in enumerate(self.children):
            name = f"{prefix}branches.{index}"
            yield from child.units(f"{name}.")
            if child.unit:
                yield name


class _Node(nn.Module):
    def __init__(self, tree: Tree, shared: nn.Parameter) -> None:
        super().__init__()
        dtype, width = torch.float64 if tree.double else torch.float32, Tree.WIDTH
        self.up = nn.Parameter(torch.randn(tree.hidden, width, dtype=dtype) / width, not tree.frozen)
        self.down = nn.Parameter(torch.randn(width, tree.hidden, dtype=dtype) / width)
        self.branches = nn.ModuleList(_Node(child, shared) for child in tree.children)
        self.last = nn.Linear(width, width)
        self.scale = nn.Parameter(torch.tensor(0.7)) if tree.scalar else None
        self.spare = nn.Parameter(torch.randn(3)) if tree.unused else None
        if tree.tied:
            self.last.weight = shared

    def forward(self, x: Tensor) -> Tensor:
        x = x + ((x.to(self.up.dtype) @ self.up.t()).tanh() @ self.down.t()).to(x.dtype)
        for branch in self.branches:
            x = x + branch(x).to(x.dtype)
        x = self.last(x).tanh()
        return x if self.scale is None else torch.mul(x, self.scale)


def module_trees(max_leaves: int = 5) -> st.SearchStrategy[Tree]:
    """Trees with shapes that don't divide, scalars, ties, several dtypes, and frozen and unused parts."""
    flags = dict.fromkeys(("scalar", "frozen", "unused", "double", "tied", "unit"), st.booleans())

    def nodes(children: st.SearchStrategy[tuple[Tree, ...]]) -> st.SearchStrategy[Tree]:
        return st.builds(Tree, hidden=st.integers(0, 9), children=children, **flags)

    def parents(below: st.SearchStrategy[Tree]) -> st.SearchStrategy[Tree]:
        return nodes(st.lists(below, min_size=1, max_size=3).map(tuple))

    return parents(st.recursive(nodes(st.just(())), parents, max_leaves=max_leaves))


def sharding_options() -> st.SearchStrategy[dict[str, Any]]:
    """Keywords of `fully_shard` that must not change what a model learns."""
    return st.fixed_dictionaries(
        {},
        optional={
            "strategy": st.sampled_from(ShardingStrategy),
            "flatten_parameters": st.booleans(),
            "shard_size_multiple": st.sampled_from([1, 3, 128]),
            "prefetch": st.integers(0, 3),
            "weight_cache": st.sampled_from([1000, "1MiB"]),
            "cpu_offload": st.booleans(),
            "sync_module_states": st.booleans(),
        },
    )
