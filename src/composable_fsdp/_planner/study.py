"""One model and one batch, under as many jobs as the advice and the chart ask about."""

import contextlib
import functools
import gc
from collections.abc import Iterator

import torch

from .._api.recompute import Recomputed
from .._runtime.memory.choice import Key
from .activations import Logits
from .costs import Costs, costs_of
from .events import Recording, assumed_recording
from .job import Batch, Job
from .skeleton import Skeleton
from .trace import trace


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """The figures must not depend on the caller's modes, on its random state, which is kept, or on when
    the garbage collector happens to run. To pause that also saves a good part of the time.
    """
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(0)
        yield


class Study:
    """Owns the recordings and the costs that have been worked out. Its jobs share precision and hardware."""

    def __init__(self, skeleton: Skeleton, batch: Batch | None, uncounted: Logits | None = None) -> None:
        self.name, self.has_inputs = type(skeleton.model).__name__, batch is not None
        self.numel, self._skeleton, self._batch = skeleton.numel, skeleton, batch
        self._uncounted = uncounted
        self._without_logits: Study | None = None
        self._traces: dict[tuple[bool, bool, frozenset[Key] | None], Recording] = {}
        self._costs: dict[Job, Costs] = {}
        self._resized: dict[int, Study] = {}

    def trace(self, job: Job) -> Recording:
        """That of a settled step. A budget decides which modules it recomputes."""
        return self.costs(job).recording if job.budget else self._trace(job, frozenset())

    @undisturbed()
    def _trace(self, job: Job, kept: frozenset[Key]) -> Recording:
        skeleton, batch = self._skeleton, self._batch
        key = job.recompute, job.offload_inputs, kept if job.budget and self.recomputes(job) else None
        if key not in self._traces:
            self._traces[key] = (
                trace(skeleton, batch, job, self._uncounted, key[2]) if batch else assumed_recording(skeleton)
            )
        return self._traces[key]

    def recomputes(self, job: Job) -> bool:
        """Whether the job asks for recomputation, or the model came with it."""
        forwards = (vars(module).get("forward") for module in self._skeleton.modules)
        return job.recompute or any(isinstance(forward, Recomputed) for forward in forwards)

    @undisturbed()
    def costs(self, job: Job) -> Costs:
        if job not in self._costs:
            self._costs[job] = costs_of(self._skeleton, functools.partial(self._trace, job), job)
        return self._costs[job]

    @property
    def batch_size(self) -> int:
        return self._batch.size if self._batch else 0

    def with_batch_size(self, size: int) -> "Study":
        assert self._batch is not None
        if size != self.batch_size and size not in self._resized:
            self._resized[size] = Study(self._skeleton, self._batch.resized(size))
        return self._resized.get(size, self)

    def without_logits(self, job: Job) -> "Study":
        """The same step with logits that take no memory, which a loss in small chunks comes close to."""
        if self._without_logits is None:
            self._without_logits = Study(self._skeleton, self._batch, self.trace(job).logits)
        return self._without_logits

    @property
    def largest_module(self) -> int:
        """The most parameters that one module has of its own. No policy makes a unit of fewer."""
        params = self._skeleton.params
        return max(sum(params[at].numel() for at in own.values()) for _, own in self._skeleton.outline)

    def computes_in_float32(self, job: Job) -> bool:
        floats = [param for param in self._skeleton.params if param.is_floating_point()]
        largest = max(floats, key=torch.numel, default=None)
        return largest is not None and (job.precision.param_dtype or largest.dtype).itemsize > 2

    def notes(self, job: Job) -> list[str]:
        notes = [*self.trace(job).notes, *self._skeleton.notes]
        if job.budget and not self.costs(job).spending:
            notes.append("The budget's choice does not settle, so the figures are those of only one step.")
        return notes

    def activation_bytes(self, job: Job) -> int:
        return max(event.peak for event in self.trace(job).events)

    def peak(self, job: Job) -> int:
        return self.costs(job).at_peak.total
