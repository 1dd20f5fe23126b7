"""`accumulate`."""

import contextlib
import gc
import math
import numbers
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .._errors import PeerOutOfMemoryError, RankMismatchError, ShardingError, name_ranks
from .._runtime.buckets.bucket import Bucket
from .._runtime.schedule.ops import JOINED
from .._runtime.schedule.schedule import OUT_OF_MEMORY
from .._runtime.units.param import managed_of
from .._runtime.units.peers import compare_copies
from .._runtime.units.unit import Unit
from .._torch.autograd import in_backward, nodes_below, post_accumulate_hooks
from .._torch.dtensor import is_dtensor
from .._torch.heap import live_instances
from .._torch.modules import never_compiled
from . import arguments
from .clipping import scale_gradients
from .install import finish_setup
from .rewind import Contents, Rewind
from .stages import touches_a_stage
from .training import units_of

B = TypeVar("B")
LossFn = Callable[[B], tuple[Tensor, float | Tensor]]

_MOST_SPLITS = 16
"""A `split` that has cut a batch this often without making it fit does not really divide it."""
_has_started_scalers: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def accumulate(
    model: nn.Module,
    batches: Iterable[B],
    loss_fn: LossFn[B],
    *,
    split: Callable[[B], Iterable[B]] | None = None,
) -> Tensor:
    """Set `.grad` to the gradient of all ranks' summed losses over all ranks' counts, and return that mean.

    All ranks must call it, each with any number of batches, or none.

    Args:
        model: Holds every parameter that is trained.
        batches: This rank's. They are all taken before the first is run.
        loss_fn: Runs the model on a batch, and returns the sum of the losses and their count.
        split: Cuts a batch that does not fit into pieces. If a rank runs out of memory, all start the step
            again, and that rank runs the pieces in the batch's place.
    """
    units = _checked(model, batches, loss_fn, split)
    finish_setup(units)
    step = _Step(model, units, loss_fn, split)
    try:
        return step.run(batches)
    except torch.OutOfMemoryError:  # before the first attempt, or between two
        step.runtime.schedule.leave(OUT_OF_MEMORY)
        raise


def _checked(model: nn.Module, batches: object, loss_fn: object, split: object) -> list[Unit]:
    units = units_of(model, "accumulate")
    if not (hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")):
        raise arguments.wrong("batches", batches, "an iterable")
    if not callable(loss_fn):
        raise arguments.wrong("loss_fn", loss_fn, "a function")
    if not (split is None or callable(split)):
        raise arguments.wrong("split", split, "a function or None")
    hooked = (name for name, param in model.named_parameters() if post_accumulate_hooks(param))
    refusals = {
        "needs a model that is sharded or replicated": not any(unit.params for unit in units),
        "computes gradients, and so can't run under no_grad": not torch.is_grad_enabled(),
        "can't run inside a forward or a backward": in_backward() or any(unit.is_open for unit in units),
        "reduces the gradients, and so can't run under no_sync": not all(unit.sync for unit in units),
        "can't run inside join, and needs none": any(unit.runtime.observer for unit in units),
        "can't run a stage of a pipeline, whose schedule has the micro-batches": touches_a_stage(model),
        "takes the mean over all ranks, which post_local_sgd does not": any(
            unit.settings.local_from is not None for unit in units
        ),
        f"scales the gradients last, so the post-accumulate hook of {(name := next(hooked, ''))} would see "
        "wrong ones": name,
    }
    if refusal := next((text for text, applies in refusals.items() if applies), None):
        raise ShardingError(f"accumulate {refusal}.")
    return units


class _Piece(NamedTuple):
    batch: Any
    splits: int = 0


class _Step(Generic[B]):
    """Owns this rank's pieces, through all attempts at one step."""

    def __init__(
        self,
        model: nn.Module,
        units: list[Unit],
        loss_fn: LossFn[B],
        split: Callable[[B], Iterable[B]] | None,
    ) -> None:
        self._model, self._units, self._loss_fn, self._split = model, units, loss_fn, split
        self._buckets = [bucket for unit in units for bucket in unit.handle.own]
        self._widest = max((u for u in units if u.handle.own), key=lambda u: len(u.settings.data_ranks))
        """A unit whose ranks all have different batches, and together have all."""
        self.runtime = max((unit.runtime for unit in units), key=lambda runtime: runtime.comm.size)
        self._topology = self._widest.handle.own[0].topologies[0]
        self._own = set(map(id, model.parameters()))
        self._pieces: list[_Piece] = []
        self._running: int | None = None
        self._failed_between_batches = False
        self._stranger: str | None = None

    def run(self, batches: Iterable[B]) -> Tensor:
        runtime = self.runtime
        with self._telling_the_others():
            self._pieces = list(map(_Piece, batches))
        for root in dict.fromkeys(unit.root() for unit in self._units if unit.has_peers):
            compare_copies(root)  # A rank without a batch has no forward to do so.
        if not self._pieces:
            self._start_scalers()
        may_repeat = (self._split or runtime.executor.cache.budget) and not runtime.comm.lockstep
        devices = [streams.device for streams in runtime.executor.devices]
        rewind = Rewind(self._model, devices) if may_repeat else None
        self._model.zero_grad()
        while (mean := self._attempt(Contents([piece.batch for piece in self._pieces if rewind]))) is None:
            assert rewind is not None
            rewind()
        return mean

    @contextlib.contextmanager
    def _telling_the_others(self) -> Iterator[None]:
        """The other ranks raise too, and name this one. An error that all ranks have is just raised."""
        try:
            yield
        except (RankMismatchError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            self.runtime.schedule.leave(f"{type(error).__name__}: {error}")
            with contextlib.suppress(ShardingError):
                self.runtime.recover()
            raise

    def _start_scalers(self) -> None:
        """torch starts a `GradScaler` at its first `scale`, which a rank without a batch never gets to."""
        if self._model not in _has_started_scalers:
            _has_started_scalers.add(self._model)
            for scaler in live_instances(torch.amp.GradScaler):
                scaler.scale(torch.zeros((), device=self._topology.device))

    def _exchange_counts(self) -> tuple[dict[int, int], list[int]]:
        """Collective. Each rank's number of pieces, and the ranks that are known to compute with this one."""
        comm, data_ranks = self.runtime.comm, self._widest.settings.data_ranks
        mine = data_ranks.index(comm.global_rank)
        said = self.runtime.exchange("starting accumulate", [len(self._pieces), mine])
        has_experts = any(u.handle.own and u.settings.data_ranks != data_ranks for u in self._units)
        by_rank = dict(zip(comm.ranks, said, strict=True))
        peers = [
            rank for rank, (_, batch) in by_rank.items() if batch == mine or has_experts or comm.lockstep
        ]
        return {rank: count for rank, (count, _) in by_rank.items()}, peers

    # One attempt

    def _attempt(self, contents: Contents) -> Tensor | None:
        """The mean, or None if all ranks are to start again."""
        runtime, cache = self.runtime, self.runtime.executor.cache
        counts, peers = self._exchange_counts()
        cache.announced_passes, cache.spent_when_reset = max(counts.values()), 0
        passes, shortage, mismatch = runtime.backward.passes, None, None
        runtime.backward.listeners.add(self)
        try:
            with self._telling_the_others():
                totals = self._run_pieces(counts, peers)
                self._take_part_to_the_end()
                if runtime.backward.passes == passes:
                    self._give_zeros()
                mean = self._take_mean(totals)
                runtime.sync_ranks("finishing accumulate")
            return mean
        except torch.OutOfMemoryError as error:  # Only its text is kept, since it holds the activations.
            runtime.schedule.leave(OUT_OF_MEMORY)
            shortage = str(error).partition("\n")[0]
        except PeerOutOfMemoryError as error:
            mismatch = str(error)
        finally:
            cache.announced_passes, runtime.own_collectives.without_batch = None, set()
            runtime.backward.listeners.discard(self)
        self._prepare_repeat(shortage, mismatch, contents)
        return None

    def _run_pieces(self, counts: dict[int, int], peers: list[int]) -> Tensor:
        backward, device = self.runtime.backward, self._topology.device
        dtype = torch.float32 if self.runtime.comm.lockstep else torch.float64
        self._running = None
        totals = torch.zeros(2, dtype=dtype, device=device)
        # Where every rank has full gradients anyway, they are reduced once.
        replicated = [
            unit
            for unit in self._units
            if len(unit.settings.shard_group.ranks) == 1 < len(unit.settings.data_ranks)
            if not (unit.settings.offload or unit.has_peers)
        ]
        try:
            for index, piece in enumerate(self._pieces):
                self._running = index
                for unit in replicated:
                    unit.set_sync(index == len(self._pieces) - 1)
                self._require_as_many(counts, peers)
                self.runtime.own_collectives.without_batch = {r for r, n in counts.items() if n <= index}
                loss, count = _sum_and_count(self._loss_fn(piece.batch))
                totals[0].add_(loss.detach().to(device))
                totals[1].add_(count.to(device, non_blocking=True) if isinstance(count, Tensor) else count)
                self._refuse_strangers(loss)
                if loss.requires_grad or count:
                    loss.backward()
                del loss
            self._running = None
        finally:
            for unit in replicated:
                unit.set_sync(True)
        if any(bucket in self.runtime.executor.unsynced for bucket in self._buckets):
            backward.reduce_held()
        return totals

    def _require_as_many(self, counts: dict[int, int], peers: list[int]) -> None:
        seen = self.runtime.own_collectives.peers
        together = set(peers).union(*(seen.get(unit, ()) for unit in self._units if seen)) & counts.keys()
        if others := [rank for rank in together if counts[rank] != len(self._pieces)]:
            seen.clear()  # The next forward shows whether it still holds.
            why = (
                "On XLA all ranks"
                if self.runtime.comm.lockstep
                else "Ranks that share collectives in forward"
            )
            raise ShardingError(
                f"{why} must give accumulate equally many batches. Here rank {self.runtime.comm.global_rank} "
                f"has {len(self._pieces)}, and rank {min(others)} has {counts[min(others)]}."
            )

    def _take_part_to_the_end(self) -> None:
        runtime = self.runtime
        try:
            while runtime.schedule.ask(JOINED) != [JOINED]:
                runtime.backward.deliver(call_hooks=False)
        finally:
            runtime.schedule.leader = None
        runtime.look_at_gradients()
        if self._stranger:
            raise _outside_the_model(self._stranger)

    def _refuse_strangers(self, loss: Tensor) -> None:
        """A reentrant checkpoint hides its part of the graph. `delivered` sees sharded parameters there."""
        for node in nodes_below([loss]):
            leaf = getattr(node, "variable", None)
            if leaf is not None and id(leaf) not in self._own and isinstance(leaf, nn.Parameter):
                managed = managed_of(leaf)
                raise _outside_the_model(
                    managed.name if managed else f"a parameter of shape {tuple(leaf.shape)}"
                )

    def delivered(self, buckets: list[Bucket]) -> None:
        if strangers := set(buckets).difference(self._buckets):
            self._stranger = min(bucket.names[0] for bucket in strangers)

    # Between two attempts

    def _prepare_repeat(self, shortage: str | None, mismatch: str | None, contents: Contents) -> None:
        """Collective. Raises on all ranks if the step can't be made to fit."""
        runtime, cache = self.runtime, self.runtime.executor.cache
        if len({unit.runtime for unit in self._units}) > 1:
            raise RankMismatchError(
                mismatch
                or f"accumulate can't repeat the step of a model on several meshes, and rank "
                f"{runtime.comm.global_rank} ran out of memory: {shortage}"
            )
        gc.collect()
        with contextlib.suppress(PeerOutOfMemoryError):
            runtime.recover()
        runtime.executor.drop_gradients()
        self._model.zero_grad()
        runtime.comm.release_memory()
        spent = cache.spent_when_reset
        cache.withheld += spent // 2
        is_intact = contents.restore()
        problem = None if shortage is None or spent else self._divide(shortage)
        outcomes = runtime.exchange("starting accumulate again", [shortage is not None, problem, is_intact])
        said = dict(zip(runtime.comm.ranks, outcomes, strict=True))
        if problems := {rank: problem for rank, (_, problem, _) in said.items() if problem}:
            raise RankMismatchError(
                f"The step does not fit: {name_ranks(problems)} ran out of memory, {problems[min(problems)]}"
            )
        if not (ran_out := [rank for rank, (has_run_out, _, _) in said.items() if has_run_out]):
            raise RankMismatchError(f"loss_fn must not catch an OutOfMemoryError. {mismatch}")
        if changed := [rank for rank, (_, _, is_intact) in said.items() if not is_intact]:
            raise RankMismatchError(
                f"The step can't be repeated after {name_ranks(ran_out)} ran out of memory, since loss_fn "
                f"has written to a batch's tensors on {name_ranks(changed)}. Let it write to copies."
            )

    def _divide(self, shortage: str) -> str | None:
        """Put pieces in the place of the batch that did not fit. Returns what prevents that."""
        if self.runtime.comm.lockstep:
            return f"and XLA can't repeat a step. {shortage}"
        if self._split is None:
            return f"and accumulate was given no split. {shortage}"
        if self._running is None:  # There is nothing to split, but memory is less fragmented now.
            had_failed, self._failed_between_batches = self._failed_between_batches, True
            return f"twice with no batch of its own running. {shortage}" if had_failed else None
        batch, splits = self._pieces[self._running]
        try:
            parts = list(self._split(batch)) if splits < _MOST_SPLITS else []
        except Exception as error:
            return f"and split raised {error!r}. {shortage}"
        if len(parts) < 2:
            return f"in a batch that split no longer divides. {shortage}"
        self._pieces[self._running : self._running + 1] = [_Piece(part, splits + 1) for part in parts]
        return None

    # The result

    def _give_zeros(self) -> None:
        for bucket in self._buckets:
            bucket.give_zeros()
        for param in self._model.parameters():
            if param.requires_grad and param.grad is None:
                param.grad = torch.zeros_like(param)

    @never_compiled
    @torch.no_grad()
    def _take_mean(self, totals: Tensor) -> Tensor:
        """A reduction has summed each gradient over its unit's ranks, and divided it by a constant."""
        doing = "adding up the ranks' losses and counts"
        total, count = self._widest.runtime.stack(self._topology, totals, doing, across_replicas=True).sum(0)
        share = torch.where(count == 0, 0, count.reciprocal())
        by_divisor: defaultdict[float, list[Tensor]] = defaultdict(list)
        for param in self._model.parameters():
            if (grad := param.grad) is not None:
                bucket = managed.bucket if (managed := managed_of(param)) else None
                by_divisor[bucket.divisor if bucket else 1].append(grad)
        for divisor, grads in by_divisor.items():
            scale_gradients(self._units, grads, share * divisor)
        is_double = any(bucket.spec.dtype == torch.float64 for bucket in self._buckets)
        return torch.where(count == 0, 0, total / count).to(torch.float64 if is_double else torch.float32)


def _outside_the_model(name: str) -> ShardingError:
    return ShardingError(
        f"accumulate scales only the gradients of its model, and the loss also trains {name}. Freeze that, "
        "or pass all that is trained, as in nn.ModuleList([model, head])."
    )


def _sum_and_count(result: Any) -> tuple[Tensor, float | Tensor]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise ShardingError(
            f"loss_fn must return the sum of the losses and their count, not a {type(result).__name__}."
        )
    loss, count = (value.full_tensor() if is_dtensor(value) else value for value in result)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = (
            f"one of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        )
        raise ShardingError(f"The sum that loss_fn returns must be a tensor of one element, not {found}.")
    if isinstance(count, Tensor) and count.numel() == 1:
        count = count.item() if count.is_cpu else count.detach().reshape(())
        if isinstance(count, Tensor):
            return loss.reshape(()), count
    if not (isinstance(count, numbers.Real) and 0 <= float(count) < math.inf):
        raise ShardingError(f"The count that loss_fn returns must be a number of at least 0, not {count!r}.")
    return loss.reshape(()), float(count)
