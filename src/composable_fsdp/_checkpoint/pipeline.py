"""The stages of a pipeline in one checkpoint, which then reads like that of the whole model."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from .._errors import CheckpointError, listing
from .group import CheckpointGroup
from .model import ModelState


def keys_of_other_stages(model: ModelState, group: CheckpointGroup, optimizers: Iterable[str]) -> set[str]:
    """Collective. The keys that a load will find, but that belong to other ranks' stages."""
    if len(group.stages) == 1:
        return set()
    keys = [
        *model.values,
        *(f"optimizers/{label}/{name}" for label in optimizers for name in model.parameters),
    ]
    said = group.ask(lambda: keys if group.rank == group.stage[0] else [])
    return set(itertools.chain(*said)) - set(keys)


def refuse_clashes(prints: Sequence[dict[str, str | None]]) -> None:
    """Each stage has given its tensors' names, with a fingerprint for those that are not sharded."""
    for first, second in itertools.combinations(prints, 2):
        if names := [
            name for name in first if name in second and (not first[name] or first[name] != second[name])
        ]:
            raise CheckpointError(
                f"Several stages of the pipeline have {listing(names)}. Let each stage keep the names that "
                "its layers have in the whole model, or give each stage a folder of its own."
            )


def merged(states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The stages' states as one. What several have, such as a copy of a buffer, is the first one's."""
    labels = dict.fromkeys(label for state in states for label in state["optimizers"])
    return {
        "model": list(map(list, _union(state["model"] for state in states).items())),
        "omitted": list(dict.fromkeys(key for state in states for key in state["omitted"])),
        "optimizers": {
            label: _merged_optimizer(
                [state["optimizers"][label] for state in states if label in state["optimizers"]]
            )
            for label in labels
        },
        "backward_passes": _union(state["backward_passes"].items() for state in states),
    }


def _union(tables: Iterable[Iterable[Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in itertools.chain(*tables):
        found.setdefault(key, value)
    return found


def _merged_optimizer(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The stages' groups with one number and the same options are one group of the whole model."""
    groups: dict[tuple[int, str], dict[str, Any]] = {}
    for part in parts:
        for index, group in enumerate(part["groups"]):
            known = groups.setdefault((index, repr(group["options"])), {**group, "params": []})
            known["params"] += group["params"]
    state = _union(part["state"].items() for part in parts)
    return {
        **parts[0],
        "groups": [groups[key] for key in sorted(groups, key=lambda key: key[0])],
        "state": state,
    }
