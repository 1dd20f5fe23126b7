"""The ranks that save or load one model, and how they fail together.

Note [Sync, then report]: a step may run a module's hooks, and so gather or write weights. A rank that fails
early never gets there. So each step ends in a sync point, at which that rank takes part in the gathers that
the others still need, or else they raise too. Only then are all ranks sure to be ready to exchange their
reports.
"""

import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import nn

from .._api.stages import require_all, stages_in, touches_a_stage
from .._api.training import units_of
from .._errors import CheckpointError, DamagedError, RankMismatchError, ShardingError, name_ranks
from .._facade import loading
from .._runtime.optim.replicas import compare_replicas
from .._runtime.runtime import Runtime
from .._runtime.setup.runtimes import runtime_for
from .._runtime.units.lookup import digest_of_model, unit_of
from .._runtime.units.param import ManagedParam
from .._torch.dtensor import pipeline_ranks
from .._torch.frames import optimizers_in_mid_step

T = TypeVar("T")
Report = dict[str, Any]
"""What one rank says of a step: a `value`, or a `problem` and whether that is a `mismatch` or `damaged`."""

_MOST_CHARACTERS = 2000
_WAIT = "In a signal handler only set a flag, and save between two steps."


def _report_of(error: Exception) -> Report:
    text = str(error) if isinstance(error, ShardingError) else f"{type(error).__name__}: {error}"
    return {
        "problem": text[:_MOST_CHARACTERS],
        "mismatch": isinstance(error, RankMismatchError),
        "damaged": isinstance(error, DamagedError),
    }


def attempt(work: Callable[[], Any]) -> tuple[Report, Exception | None]:
    try:
        return {"value": work()}, None
    except Exception as error:
        return _report_of(error), error


def verdict(doing: str, ranks: Sequence[int], reports: Sequence[Report]) -> str | None:
    """The first problem, with the ranks that had it. A mismatch may only follow from another problem."""
    problems = {rank: said["problem"] for rank, said in zip(ranks, reports, strict=True) if "problem" in said}
    if not problems:
        return None
    causes = (said["problem"] for said in reports if "problem" in said and not said.get("mismatch"))
    first = next(causes, next(iter(problems.values())))
    who = name_ranks(rank for rank, problem in problems.items() if problem == first)
    return f"{doing} failed on {who}: {first}"


class CheckpointGroup:
    """The ranks of the model's widest unit. For a plain model, those of the default process group.

    With `only_reading`, the ranks of a plain model have nothing to agree on, so any of them may come alone.
    """

    def __init__(self, model: nn.Module, api: str, *, only_reading: bool = False) -> None:
        self.api, self.units = api, units_of(model, api)
        self.runtimes = list(dict.fromkeys(unit.runtime for unit in self.units))
        for runtime in self.runtimes:
            if runtime.schedule.is_busy:
                raise CheckpointError(f"{api} has interrupted an exchange with the other ranks. {_WAIT}")
            runtime.recover()
            runtime.residents.swap_back()
            if runtime.computing():
                raise CheckpointError(f"{api} can't be used while the model runs forward or backward.")
        self.runtime: Runtime | None = max(self.runtimes, key=lambda r: r.comm.size, default=None)
        if self.runtime is None:
            self.rank = dist.get_rank() if dist.is_initialized() else 0
            self.ranks: tuple[int, ...] = tuple(range(dist.get_world_size() if dist.is_initialized() else 1))
            if not only_reading:
                self.runtime = runtime_for(self.ranks, torch.device("cpu"), None)
        else:
            self.rank, self.ranks = self.runtime.comm.rank, self.runtime.comm.ranks
        self.size = len(self.ranks)
        self.stages = [list(range(self.size))]
        """For each stage of a pipeline that takes part, the positions of its ranks in `ranks`."""
        self._marks, self._only_reading = stages_in(model), only_reading
        self._model = model
        if not all(set(runtime.comm.ranks) <= set(self.ranks) for runtime in self.runtimes):
            raise CheckpointError(
                f"{api} needs one unit that spans all the model's ranks. Shard or replicate the root module."
            )
        for runtime in dict.fromkeys(filter(None, (self.runtime, *self.runtimes))):
            runtime.schedule.checks.hurry()
            runtime.sync_ranks(f"calling {api}", digest_of_model(self.units, runtime))
            runtime.comm.run_traced_work()

    @property
    def stage(self) -> list[int]:
        """The positions of the ranks that have the same modules as this one."""
        return next(stage for stage in self.stages if self.rank in stage)

    def _pipeline_ranks(self) -> tuple[int, ...]:
        """This rank and its peers in the other stages. Until the stage is made, only the mesh can tell."""
        if not self.units:
            return ()
        if self._marks:
            return self._marks[0].ranks
        if touches_a_stage(self._model):  # It is only a part of one.
            return ()
        settings = self.units[0].settings
        peers = pipeline_ranks(settings.facade.mesh) if settings.facade else settings.pipeline_ranks
        return () if set(peers) <= set(self.ranks) else peers

    def join_stages(self, folder: Callable[[], object]) -> None:
        """Collective. Become one group with the pipeline's other stages that name the same folder."""
        if not (peers := self._pipeline_ranks()):
            return
        mine = self.from_first(lambda: str(folder()))
        report, doing = [mine, self.ranks, len(self._marks)], f"calling {self.api} on a pipeline"
        everyone = runtime_for(peers, torch.device("cpu"), None).exchange(doing, report)
        said = [each for each in everyone if each[0] == mine]
        stages = sorted(ranks for _, ranks, _ in said)
        if len(said) > 1 and self._marks and not self._only_reading:  # Another save would replace these.
            require_all(self.api, sum(count for *_, count in said), self._marks[0], CheckpointError)
        rank, self.ranks = self.ranks[self.rank], tuple(sorted(itertools.chain(*stages)))
        self.rank, self.size = self.ranks.index(rank), len(self.ranks)
        self.stages = [list(map(self.ranks.index, ranks)) for ranks in stages]
        self.runtime = runtime_for(self.ranks, torch.device("cpu"), None)

    def refuse_half_a_step(self) -> None:
        """Some weights or some of an optimizer's state would be from before the step, and some from after."""
        stepping = optimizers_in_mid_step()
        for runtime in self.runtimes:
            if runtime.state.stepping and stepping != []:
                raise CheckpointError(f"An optimizer is in the middle of its step. {_WAIT}")
            if (torn := runtime.state.half_stepped) and unit_of(cast(ManagedParam, torn)) in self.units:
                raise CheckpointError(
                    "The last optimizer step raised halfway, so only some of the weights have taken it. "
                    "Resume from the last checkpoint."
                )

    def prepare(self) -> None:
        """Give values to what came from the meta device, as any first use does."""
        for root in dict.fromkeys(unit.root() for unit in self.units):
            if root.needs_setup:
                root.prepare_for_state()
        for runtime in self.runtimes:
            runtime.sync_ranks(f"calling {self.api}")
            runtime.comm.run_traced_work()

    def prepare_to_save(self) -> None:
        """As `prepare`. Raises on all ranks if they have written different values into one model."""
        self.prepare()
        for root in dict.fromkeys(unit.root() for unit in self.units):
            loading.finish(root)
        for unit in self.units:
            compare_replicas(unit)
        for runtime in self.runtimes:
            runtime.schedule.checks.read_traced()
            runtime.schedule.checks.hurry()
            runtime.sync_ranks(f"calling {self.api}")

    def ask(self, work: Callable[[], Any]) -> list[Any]:
        """All ranks' results of `work`, which must be JSON. If it raises on any rank, this does on all."""
        report, error = attempt(work)
        if self.runtime is None:
            ranks, reports = [self.rank], [json.loads(json.dumps(report))]
        else:
            doing = f"finishing a step of {self.api}"
            while True:  # `load_state_dict` notes an error and goes on, so there may be several
                try:
                    self.runtime.sync_ranks(doing)  # see Note [Sync, then report]
                    break
                except RankMismatchError as mismatch:
                    if self.runtime.comm.watchdog.failure:
                        raise
                    report, error = (report, error) if error else (_report_of(mismatch), mismatch)
            ranks, reports = list(self.ranks), self.runtime.comm.control.exchange(report)
        if problem := verdict(self.api, ranks, reports):
            kind = DamagedError if any(said.get("damaged") for said in reports) else CheckpointError
            raise kind(problem) from error
        return [said["value"] for said in reports]

    def do(self, work: Callable[[], T]) -> T:
        """As `ask`, for a result that stays on its rank."""
        results: list[T] = []
        self.ask(lambda: results.append(work()))
        return results[0]

    def from_first(self, work: Callable[[], Any]) -> Any:
        """As `ask`, for work that only the first rank does."""
        return self.ask(lambda: None if self.rank else work())[0]
