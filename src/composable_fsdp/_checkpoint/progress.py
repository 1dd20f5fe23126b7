"""What else a run needs to go on bit for bit: the random generators, and post-local SGD's count."""

import random
import sys
from typing import Any

import torch

from .._runtime.slot import slot_of
from .model import ModelState
from .team import Team


def _device(model: ModelState, team: Team) -> torch.device | None:
    devices = [slab.topologies[0].device for unit in team.units for slab in unit.handle.own]
    devices += [param.device for param in model.parameters.values()]
    return next((device for device in devices if device.type != "cpu"), None)


def _generator_of(device: torch.device) -> Any:
    if device.type == "xla":
        return sys.modules["torch_xla.core.xla_model"]
    return torch.get_device_module(device)


def random_state(model: ModelState, team: Team) -> dict[str, Any]:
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
    if device := _device(model, team):
        state[device.type] = _generator_of(device).get_rng_state(device=str(device))
    return state


def set_random_state(state: dict[str, Any], model: ModelState, team: Team) -> None:
    torch.set_rng_state(state["cpu"])
    random.setstate(state["python"])
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])
    if (device := _device(model, team)) and device.type in state:
        _generator_of(device).set_rng_state(state[device.type], device=str(device))


def backward_passes(model: ModelState) -> dict[str, int]:
    slots = {name: slot_of(param) for name, param in model.parameters.items()}
    return {
        name: slot.slab.backward_passes
        for name, slot in slots.items()
        if slot and slot.slab and slot.slab.local_from is not None
    }


def set_backward_passes(counts: dict[str, int], model: ModelState) -> None:
    for name, param in model.parameters.items():
        if name in counts and (slot := slot_of(param)) and slot.slab:
            slot.slab.backward_passes = counts[name]
