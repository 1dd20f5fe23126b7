"""The same job as one real rank on torch's fake process group, to hold the model's figures against."""

import functools
from typing import Any

from common.ranks import Ranks
from one_rank import Rank

from . import training
from .jobs import Job


def measure(contender: str, job: Job, options: dict[str, Any], steps: int, device: str) -> dict[str, float]:
    prepare = functools.partial(training.prepare, contender, job, options, device)
    on_cpu = device == "cpu"
    with Ranks(1, backend="none") as ranks:
        ranks.call(Rank, prepare, device, job.ranks)
        # The model's peak is that of any step, the first included, and of no set-up.
        settling = training.settling_steps(contender)
        (settled,) = ranks.call("train" if on_cpu else "peak", settling, watch=on_cpu)
        (times,) = ranks.call("train", steps)
        (kernels,) = ranks.call("kernels")
    mib = ranks.peak_mib if on_cpu else settled["mib"]
    return {"real_kernels": kernels, "real_queued_ms": times["host_ms"], "real_gib": mib / 1024}
