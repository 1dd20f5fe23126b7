"""Trains one small model in each way that the library offers, and holds it against one plain process."""

import functools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from .._api.clipping import clip_grad_norm_
from .._api.recompute import checkpoint_module
from .._api.sharding import fully_shard, replicate
from .._checkpoint import full_state_dict, load_checkpoint, save_checkpoint
from .._checkpoint.group import CheckpointGroup
from .._errors import ShardingError
from .._options import MixedPrecision, ShardingStrategy

_WIDTH, _ROWS = 48, 2
_STEPS = 6
"""Enough for the ranks to follow a recorded order, with prefetching."""
_TOLERANCE, _BFLOAT16_TOLERANCE = 1e-3, 0.1
"""Of the largest change that training makes to a weight."""


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 101), nn.Linear(101, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return x.add(self.down(self.up(self.norm(x)).tanh()))


def _build(seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(_WIDTH, _WIDTH), *(_Block() for _ in range(4)))


def _optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


class Trials:
    """Each trial is collective, raises if the weights are wrong, and returns how far off they are."""

    def __init__(self, group: CheckpointGroup, device: torch.device, folder: Path) -> None:
        self._group, self._device, self._folder = group, device, folder
        reference = _build()
        self._train(reference, _optimizer(reference), range(_STEPS), slice(None))
        self._wanted, start = reference.state_dict(), _build().state_dict()
        self._change = max(float((self._wanted[key] - start[key]).abs().max()) for key in start)

    def all(self, ranks_per_host: int) -> Iterator[tuple[str, Callable[[], float]]]:
        for strategy in ShardingStrategy:
            yield strategy.name, functools.partial(self._sharded, strategy=strategy)
        yield "replicate", lambda: self._trained(replicate(_build(), device_id=self._device))
        size = self._group.size
        shards = ranks_per_host if 1 < ranks_per_host < size and not size % ranks_per_host else size // 2
        if shards > 1 and not size % shards:
            yield f"hybrid, {size // shards} x {shards}", functools.partial(self._hybrid, shards)
        low = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        yield "bfloat16", functools.partial(self._sharded, _BFLOAT16_TOLERANCE, mixed_precision=low)
        yield (
            "recomputation",
            lambda: self._trained(checkpoint_module(self._shard(_build()), policy={_Block})),
        )
        yield "cpu_offload", functools.partial(self._sharded, cpu_offload=True)
        yield "checkpoint", self._resumed

    def _shard(self, model: nn.Module, **options: Any) -> nn.Module:
        return fully_shard(model, policy={_Block}, device_id=self._device, **options)

    def _sharded(self, tolerance: float = _TOLERANCE, **options: Any) -> float:
        return self._trained(self._shard(_build(), **options), tolerance)

    def _hybrid(self, shards: int) -> float:
        shape = self._group.size // shards, shards
        return self._sharded(mesh=init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")))

    def _trained(self, model: nn.Module, tolerance: float = _TOLERANCE) -> float:
        self._train(model, _optimizer(model), range(_STEPS))
        return self._compare(model, tolerance)

    def _resumed(self) -> float:
        """Saves halfway, and goes on in a model that starts from other weights and is cut another way."""
        folder = self._group.from_first(
            lambda: tempfile.mkdtemp(prefix="fsdp-check-", dir=self._folder.resolve())
        )
        try:
            first, second = self._shard(_build()), self._shard(_build(1), flatten_parameters=True)
            self._train(first, optimizer := _optimizer(first), range(_STEPS // 2))
            save_checkpoint(Path(folder, "checkpoint"), first, optimizer)
            load_checkpoint(Path(folder, "checkpoint"), second, optimizer := _optimizer(second))
        finally:
            if self._group.rank == 0:
                shutil.rmtree(folder, ignore_errors=True)
        self._train(second, optimizer, range(_STEPS // 2, _STEPS))
        return self._compare(second, _TOLERANCE)

    def _train(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, steps: range, ranks: slice | None = None
    ) -> None:
        """On the batches of `ranks`, or else on this rank's."""
        for step in steps:
            batches = torch.randn(
                self._group.size, _ROWS, _WIDTH, generator=torch.Generator().manual_seed(step)
            )
            model(batches[ranks or self._group.rank]).float().square().mean().backward()
            clip_grad_norm_(model, 1.0)
            optimizer.step()
            optimizer.zero_grad()

    def _compare(self, model: nn.Module, tolerance: float) -> float:
        weights = full_state_dict(model, rank0_only=False)
        errors = {
            key: float((weights[key] - want).abs().max()) / self._change for key, want in self._wanted.items()
        }
        for key, error in errors.items():
            if not error <= tolerance:
                raise ShardingError(
                    f"{key} is off by {error:.1e} of its training, and {tolerance:.0e} is allowed."
                )
        return max(errors.values())
