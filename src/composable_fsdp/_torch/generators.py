"""torch's global random generators, which the host and each accelerator have."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor


def generator_states(devices: Iterable[torch.device]) -> dict[torch.device, Tensor]:
    """The host's state first, and then those of the accelerators among `devices`."""
    states = {torch.device("cpu"): torch.get_rng_state()}
    for device in devices:
        if device.type != "cpu":
            states[device] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_generator_states(states: Mapping[torch.device, Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
