"""Holds sharded training against one plain process that runs every rank's batch."""

import contextlib
import functools
import random
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._api.sharding import fully_shard
from .._tensor.parameter import SHARD_HOLDERS
from .._tensor.sharded import ShardedTensor
from .._transport.topology import padded, unpadded
from .._tree import leaves
from ._pool import RankPool

Run = Callable[[nn.Module, int], object]
"""What one rank does with a model, given its rank."""
MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


def whole(tensor: Tensor) -> Tensor:
    """A plain, detached CPU tensor from a sharded or a plain one. All ranks must call it."""
    tensor = tensor.detach()
    gathered: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
    return gathered.cpu()


def _gather_together(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """As `whole` of each, with one message for those that are cut by rows among the same ranks."""
    found: dict[str, Tensor] = {}
    groups: defaultdict[object, dict[str, ShardedTensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if isinstance(tensor, ShardedTensor) and type(tensor) in SHARD_HOLDERS:
            sharding = tensor._sharding
            if sharding.is_divided and not sharding.region and not tensor._local.is_meta:
                groups[sharding.topology, tensor.dtype, tensor._local.device][name] = tensor
                continue
        found[name] = whole(tensor)
    for group in groups.values():
        cuts = [tensor._sharding.cut for tensor in group.values()]
        widths, sharding = [cut.longest for cut in cuts], next(iter(group.values()))._sharding
        own = torch.cat(list(map(padded, map(ShardedTensor._values, group.values()), widths)))
        sharding.runtime.sync_ranks(f"gathering {len(group)} tensors to compare them", hash(tuple(widths)))
        stacked = sharding.topology.shards.stack_now(own).cpu()
        for name, cut, rows in zip(group, cuts, stacked.split(widths, dim=1), strict=True):
            found[name] = unpadded(rows, cut)
    return found


def _seed_everything(seed: int) -> None:
    """Models draw from all three: wav2vec 2.0, for one, drops layers by numpy's numbers."""
    torch.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def _build_seeded(build: Callable[[], nn.Module]) -> nn.Module:
    _seed_everything(0)
    return build()


def _sgd(params: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.01)


class Twins:
    """A plain `reference` and a sharded `model` that start equal. Use it on every rank of a `RankPool`.

    The reference runs each rank's work in turn, with that rank's buffers and random numbers, and
    averages the gradients.

    Args:
        build: Makes the model. It is called twice, with the same seed.
        shard: Shards the model in place.
        optimizer: Makes an optimizer from parameters. The default is SGD with momentum.
        mean: Whether gradients are averaged or summed.
    """

    def __init__(
        self,
        build: Callable[[], nn.Module],
        shard: Callable[[nn.Module], object] = fully_shard,
        optimizer: MakeOptimizer = _sgd,
        *,
        mean: bool = True,
    ) -> None:
        self.rank, self.world_size = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        self.reference, self.model = _build_seeded(build), _build_seeded(build)
        shard(self.model)
        self.optimizers = [
            optimizer([p for p in model.parameters() if p.is_floating_point() or p.is_complex()])
            for model in self
        ]
        self._scale = 1 / self.world_size if mean else 1.0
        self._buffers = [self._copy_buffers() for _ in range(self.world_size)]
        self._rounds = 0

    def __iter__(self) -> Iterator[nn.Module]:
        return iter((self.reference, self.model))

    def run(self, work: Run) -> tuple[Any, Any]:
        """Do `work(model, rank)` with both, and return this rank's two results. Gradients accumulate."""
        self._rounds += 1
        params = list(self.reference.parameters())
        totals, results = [param.grad for param in params], []
        for rank in range(self.world_size):
            for param in params:
                param.grad = None
            with self._as_rank(rank):
                results.append(work(self.reference, rank))
            for index, param in enumerate(params):
                if param.grad is not None:
                    share, total = param.grad.detach().to_dense() * self._scale, totals[index]
                    totals[index] = share if total is None else total + share
        for param, total in zip(params, totals, strict=True):
            param.grad = total
        _seed_everything(self._seed(self.rank))
        return results[self.rank], work(self.model, self.rank)

    def step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for model in self:
            model.zero_grad(set_to_none)

    def train(self, work: Run, steps: int = 3, *, rtol: float = 1e-4, atol: float = 1e-5) -> None:
        """Take steps in which `work` computes the gradients, and compare after each."""
        for _ in range(steps):
            self.zero_grad()
            self.run(work)
            self.step()
            self.assert_same(rtol=rtol, atol=atol)

    def assert_same(self, *, rtol: float = 1e-4, atol: float = 1e-5) -> None:
        """Names, weights, gradients, the absence of gradients, and this rank's buffers."""
        want, got = (dict(model.named_parameters()) for model in self)
        if list(want) != list(got):
            raise AssertionError(f"The parameters are {list(got)}, not {list(want)}.")
        # Gather everything first: a rank that failed in between would leave the others waiting.
        grads = {f"{name}.grad": param.grad for name, param in got.items() if param.grad is not None}
        gathered = _gather_together({**got, **grads})
        pairs: dict[str, tuple[Tensor | None, Tensor | None]] = {}
        for name in got:
            pairs[f"{name}.grad"] = gathered.get(f"{name}.grad"), want[name].grad
            pairs[name] = gathered[name], want[name]
        pairs.update(
            {name: (b, self._buffers[self.rank].get(name)) for name, b in self.model.named_buffers()}
        )
        for name, (actual, expected) in pairs.items():
            if actual is None or expected is None:
                if actual is not expected:
                    raise AssertionError(
                        f"{name} is None {'when sharded' if actual is None else 'in one process'} only."
                    )
                continue
            actual, expected = actual.cpu().to(expected.dtype), expected.detach().cpu()
            is_simple = expected.dtype == torch.float32 and actual.layout == expected.layout == torch.strided
            if is_simple and actual.shape == expected.shape and torch.allclose(actual, expected, rtol, atol):
                continue  # `assert_close` takes many times as long.
            torch.testing.assert_close(
                actual,
                expected,
                rtol=rtol,
                atol=atol,
                msg=functools.partial(
                    "{} differs from one process after round {}: {}".format, name, self._rounds
                ),
            )

    def _seed(self, rank: int) -> int:
        return self._rounds * self.world_size + rank

    def _copy_buffers(self) -> dict[str, Tensor]:
        return {name: buffer.detach().clone() for name, buffer in self.reference.named_buffers()}

    @contextlib.contextmanager
    def _as_rank(self, rank: int) -> Iterator[None]:
        for name, buffer in self.reference.named_buffers():
            buffer.data = self._buffers[rank].get(name, buffer).to(buffer.dtype)
        _seed_everything(self._seed(rank))
        yield
        self._buffers[rank] = self._copy_buffers()


def _default_loss(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(loss, Tensor):
        return loss
    tensors = [leaf for leaf in leaves(output) if isinstance(leaf, Tensor) and leaf.requires_grad]
    if not tensors:
        raise ValueError(
            f"The model's output, a {type(output).__name__}, shows no tensor to train on. Pass loss."
        )
    return torch.stack([tensor.float().square().mean() for tensor in tensors]).sum()


def assert_trains_the_same(
    build: Callable[[], nn.Module],
    batch: Callable[[], Any],
    *,
    loss: Callable[[Any], Tensor] = _default_loss,
    optimizer: MakeOptimizer = _sgd,
    shard: Callable[..., object] = fully_shard,
    ranks: RankPool | int = 2,
    steps: int = 3,
    rtol: float = 1e-4,
    atol: float = 1e-5,
    **options: Any,
) -> None:
    """Train a model sharded and in one plain process, and raise `AssertionError` where they part.

    Args:
        build: Makes the model.
        batch: Draws the model's input: a tensor, a tuple of arguments or a dict of keyword arguments.
            The seed differs for each rank and step.
        loss: Turns the output into a loss. The default takes its `loss`, or the mean square of its tensors.
        optimizer: Makes an optimizer from parameters.
        shard: Called as `shard(model, **options)`.
        ranks: A pool to run on, or how many ranks to start for this one check.
        steps: How many optimizer steps to take.
        rtol: Relative tolerance.
        atol: Absolute tolerance.
        options: Keywords of `fully_shard`, such as `policy`.
    """

    def work(model: nn.Module, rank: int) -> None:
        inputs = batch()
        if isinstance(inputs, Mapping):
            output = model(**inputs)
        else:
            output = model(*inputs) if isinstance(inputs, tuple) else model(inputs)
        loss(output).backward()

    def check() -> None:
        mean = options.get("reduce_op") != "sum"
        twins = Twins(build, functools.partial(shard, **options), optimizer, mean=mean)
        twins.train(work, steps, rtol=rtol, atol=atol)

    with contextlib.nullcontext(ranks) if isinstance(ranks, RankPool) else RankPool(ranks) as pool:
        pool.run(check)
