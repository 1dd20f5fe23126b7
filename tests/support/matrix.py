"""On which transports a test runs, and with which `Tuning`. Only its fixture, folder and markers decide.

A variant is a transport with a tuning. The tests' models are tiny, so the tuning `shrunk` treats their
matrices as large ones.

    make test       every case on collectives
    make test-all   one case of each test on shared memory and on the simulated accelerator too
    make soak       the other cases, each transport's other tuning, and what a `transports` marker leaves out
"""

from typing import NamedTuple

import pytest

COLLECTIVES, SHARED_MEMORY, SIMULATED, GPU = "collectives", "shared-memory", "simulated", "gpu"
ON_CPUS = [COLLECTIVES, SHARED_MEMORY]

TUNINGS = "default", "shrunk"
USUAL_TUNING = {COLLECTIVES: "shrunk", SHARED_MEMORY: "default", SIMULATED: "shrunk", GPU: "shrunk"}
"""For tests on `ranks`. The other fixtures count messages or bytes, and have the default."""

ON_ACCELERATORS = {
    "accelerator",
    "api",
    "checkpoint",
    "fsdp2",
    "parallel",
    "profile",
    "quantized",
    "runtime",
    "stores",
    "tensor",
    "transport",
}
"""The folders whose tests on `ranks` or `wire` also run on an accelerator."""


class Variant(NamedTuple):
    transport: str
    tuning: str


def variants_of(test, fixture, *, on_gpus):
    """The parameters of `fixture` for one test function, each with its markers."""
    chosen_transports = _named_by(test, "transports", USUAL_TUNING)
    chosen_tunings = _named_by(test, "tuning", TUNINGS)
    found = []
    for transport in _transports(test, fixture, GPU if on_gpus else SIMULATED):
        usual = USUAL_TUNING[transport] if fixture == "ranks" else "default"
        for tuning in chosen_tunings or (TUNINGS if fixture == "ranks" else [usual]):
            marks = []
            if transport in (SIMULATED, GPU):
                marks.append(transport)
            if transport != COLLECTIVES:
                marks.append("matrix")
            is_left_out = chosen_transports and transport not in (*chosen_transports, GPU)
            if is_left_out or (not chosen_tunings and tuning != usual):
                marks.append("soak")
            found.append(
                pytest.param(
                    Variant(transport, tuning),
                    id=f"{transport}-{tuning}",
                    marks=[getattr(pytest.mark, name) for name in marks],
                )
            )
    return found


def leave_cases_to_the_soak(items):
    """Shared memory and the simulator keep the last case of each test. CI's time allows no more."""
    last = {}
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        variant = params.get("ranks") or params.get("wire")
        if (
            variant
            and variant.transport in (SHARED_MEMORY, SIMULATED)
            and not item.get_closest_marker("soak")
        ):
            key = item.path, item.originalname, variant
            if key in last:
                last[key].add_marker(pytest.mark.soak)
            last[key] = item


def _transports(test, fixture, accelerator):
    if fixture == "simulator":
        return [SIMULATED]
    if fixture == "accelerated":
        return [accelerator]
    on_cpus = ON_CPUS if fixture == "ranks" else [COLLECTIVES]
    if test.path.parent.name in ON_ACCELERATORS and not test.get_closest_marker("cpu_only"):
        return [*on_cpus, accelerator]
    return on_cpus


def _named_by(test, marker, known):
    mark = test.get_closest_marker(marker)
    names = mark.args if mark else ()
    if unknown := set(names) - set(known):
        raise pytest.UsageError(f"{test.nodeid}: the marker {marker} takes {list(known)}, not {unknown}.")
    return names
