"""What else a run needs to go on bit for bit: the random generators, and post-local SGD's count."""

import random
import sys
from typing import Any

import torch

from .._runtime.units.param import managed_of
from .._xla.devices import generator_of
from .group import CheckpointGroup
from .model import ModelState


def _device(model: ModelState, group: CheckpointGroup) -> torch.device | None:
    devices = [bucket.topologies[0].device for unit in group.units for bucket in unit.handle.own]
    devices += [param.device for param in model.parameters.values()]
    return next((device for device in devices if device.type != "cpu"), None)


def random_state(model: ModelState, group: CheckpointGroup) -> dict[str, Any]:
    state: dict[str, Any] = {"cpu": torch.get_rng_state(), "python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state(legacy=False)
        # As a list, so that a process without numpy can load the checkpoint.
        state["numpy"]["state"] = {
            key: value.tolist() if hasattr(value, "tolist") else value
            for key, value in state["numpy"]["state"].items()
        }
        if state["numpy"]["bit_generator"] != "MT19937":
            del state["numpy"]
    if device := _device(model, group):
        state[device.type] = generator_of(device).get_rng_state(device=str(device))
    return state


def set_random_state(state: dict[str, Any], model: ModelState, group: CheckpointGroup) -> None:
    torch.set_rng_state(state["cpu"])
    random.setstate(state["python"])
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])
    if (device := _device(model, group)) and device.type in state:
        generator_of(device).set_rng_state(state[device.type], device=str(device))


def backward_passes(model: ModelState) -> dict[str, int]:
    managed_params = {name: managed_of(param) for name, param in model.parameters.items()}
    return {
        name: managed.bucket.backward_passes
        for name, managed in managed_params.items()
        if managed and managed.bucket and managed.bucket.local_from is not None
    }


def set_backward_passes(counts: dict[str, int], model: ModelState) -> None:
    for name, param in model.parameters.items():
        if name in counts and (managed := managed_of(param)) and managed.bucket:
            managed.bucket.backward_passes = counts[name]
