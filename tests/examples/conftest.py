import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.device import require_simulator

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="session")
def run_example():
    """Runs a script as a user would, under torchrun for several ranks. Returns all that it prints."""

    def run(name, *args, ranks=1, env=None, simulated=False):
        if simulated:
            require_simulator()
            env = {"PYTHONPATH": os.pathsep.join(sys.path), **(env or {})}
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher = [*torchrun, f"--nproc-per-node={ranks}"] if ranks > 1 else []
        with subprocess.Popen(
            [
                sys.executable,
                *launcher,
                *["-m", "support.accelerator"] * simulated,
                EXAMPLES / name,
                *map(str, args),
            ],
            env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        ) as process:
            try:
                output = process.communicate(timeout=300)[0]
            finally:
                process.terminate()  # which torchrun passes on to the ranks
        assert process.returncode == 0, output
        return output

    return run


@pytest.fixture
def import_example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module
