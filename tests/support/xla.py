"""Runs checks on real torch_xla with several CPU devices, in a process of their own.

    python xla.py MODULE_FILE [CHECK ...]

A device that is late aborts the process, so the verdicts are printed as they come.
"""

import os
import runpy
import subprocess
import sys
import traceback
from pathlib import Path

ENVIRONMENT = {
    "PJRT_DEVICE": "CPU",
    "PJRT_CPU_ASYNC_CLIENT": "0",
    "XLA_SYNC_WAIT": "1",
    "XLA_THREAD_POOL_SIZE": "8",
    "PJRT_NPROC": "8",
}


def run_checks(file, devices, *names):
    """The output of the functions of `file` that are named, or else of all that start with `check_`."""
    tests = str(Path(__file__).parents[1])
    path = os.pathsep.join(filter(None, [tests, os.environ.get("PYTHONPATH")]))
    env = {**os.environ, **ENVIRONMENT, "CPU_NUM_DEVICES": str(devices), "PYTHONPATH": path}
    command = [sys.executable, "-m", "support.xla", str(file), *names]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    return done.stdout + done.stderr


def _device_main(index, checks):
    for name, check in checks.items():
        try:
            check()
        except BaseException:
            print(f"FAILED {name} on device {index}\n{traceback.format_exc()}", flush=True)
            os._exit(1)
        print(f"PASSED {name} on device {index}\n", end="", flush=True)


if __name__ == "__main__":
    import torch
    from torch_xla._internal import pjrt

    torch.set_num_threads(1)
    found = runpy.run_path(sys.argv[1])
    checks = {name: found[name] for name in sys.argv[2:] or found if name.startswith("check_")}

    def main():
        import torch_xla.runtime

        _device_main(torch_xla.runtime.global_ordinal(), checks)

    # What `torch_xla.launch` does for CPU devices, less the second start of Python.
    pjrt._run_thread_per_device(0, 1, main, pjrt.initialize_multiprocess)
