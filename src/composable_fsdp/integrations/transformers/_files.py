"""A Hugging Face folder's tensors, under the names and in the shapes that a model has for them.

transformers renames many tensors as it loads them, and fuses some, such as Mixtral's experts.
"""

import copy
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from ..._checkpoint.pretrained import find_files, list_tensors
from ..._checkpoint.reader import Saved, Source


class Files:
    """Owns the folder's open files, and knows which tensors need transformers' conversions."""

    def __init__(self, model: nn.Module, folder: Path) -> None:
        self._model = model
        paths, places = find_files(folder, folder)
        self._source = Source(paths)
        tensors = list_tensors(self._source, places)
        self.direct: dict[str, Saved] = {}
        """What needs only a new name, by that name. Each rank reads just its part of these."""
        self._converters: dict[str, Any] = {}
        self._rules = get_model_conversion_mapping(model) if isinstance(model, PreTrainedModel) else []
        renamings = [rule for rule in self._rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in self._rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        wanted, prefix = model.state_dict(keep_vars=True), getattr(model, "base_model_prefix", None)
        for name in sorted(tensors, key=dot_natural_key):
            key, pattern = rename_source_key(name, renamings, converters, prefix, wanted)
            if key not in wanted and name in wanted:
                key, pattern = name, None
            if pattern is None or key not in wanted:
                self.direct[key] = tensors[name]
                continue
            if key not in self._converters:
                self._converters[key] = copy.deepcopy(by_pattern[pattern])
            self._converters[key].add_tensor(
                key, name, pattern, functools.partial(Saved.whole, tensors[name])
            )

    def converted(self) -> Iterator[tuple[str, Tensor]]:
        """The other tensors, whole, and so one at a time."""
        for first, converter in self._converters.items():
            for key, value in converter.convert(first, model=self._model, config=self._model.config).items():
                yield key, value[0] if isinstance(value, list) else value

    def used_rules(self) -> list[Any]:
        return [rule for rule in self._rules if rule.was_used()]

    def close(self) -> None:
        self._source.close()
