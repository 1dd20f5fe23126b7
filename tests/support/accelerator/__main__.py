"""Runs a program with the simulated accelerator installed, and fails it if there was any hazard.

PYTHONPATH=tests torchrun --nproc-per-node 2 -m support.accelerator SCRIPT_OR_MODULE [ARGS]
"""

import runpy
import sys

from . import devices_used, hazards, install

install()
program = sys.argv.pop(1)
try:
    (runpy.run_path if program.endswith(".py") else runpy.run_module)(program, run_name="__main__")
finally:
    found = hazards()
    print(f"Simulated devices {devices_used()}: {len(found)} hazards.\n", end="", flush=True)
    if found:
        sys.exit(found[0])
