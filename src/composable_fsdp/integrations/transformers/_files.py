"""A Hugging Face folder's tensors, under the names and in the shapes that a model has for them.

transformers renames many tensors as it loads them, and fuses some, such as Mixtral's experts.
"""

import copy
import functools
from collections.abc import Callable, Iterator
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

    def __init__(self, model: nn.Module, folder: Path, quantizer: Any = None) -> None:
        self._model = model
        paths, places = find_files(folder)
        self._source = Source(paths)
        tensors = list_tensors(self._source, places)
        self.direct: dict[str, Saved] = {}
        """The tensors that need only a new name, by that name.

        Each rank reads just its local shard of these.
        """
        self._converters: dict[str, Any] = {}
        self.quantized: dict[str, Any] = {}
        """By key, the conversion for each weight that `quantizer` makes. They are not among the others."""
        self.prepare: Callable[[Tensor], Tensor] = lambda tensor: tensor
        """Applied to what those conversions read."""
        self._rules: list[Any] = []
        if isinstance(model, PreTrainedModel):
            self._rules = get_model_conversion_mapping(model, hf_quantizer=quantizer)
        renamings = [rule for rule in self._rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in self._rules if isinstance(rule, WeightConverter)]
        deserializing = (
            converters[len(converters) - len(quantizer.get_weight_conversions()) :] if quantizer else []
        )
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        wanted, prefix = model.state_dict(keep_vars=True), getattr(model, "base_model_prefix", None)
        for name in sorted(tensors, key=dot_natural_key):
            key, pattern = rename_source_key(name, renamings, converters, prefix, wanted)
            if key not in wanted and name in wanted:
                key, pattern = name, None
            is_quantized = quantizer and key in wanted and quantizer.param_needs_quantization(model, key)
            is_renamed = pattern is None or (quantizer and by_pattern[pattern] in deserializing)
            if key not in wanted or (is_renamed and not is_quantized):
                self.direct[key] = tensors[name]
                continue
            converters_of_kind = self.quantized if is_quantized else self._converters
            if key not in converters_of_kind:
                rule = WeightRenaming(name, key) if pattern is None else copy.deepcopy(by_pattern[pattern])
                converters_of_kind[key] = rule
            read = functools.partial(self._read, tensors[name], bool(is_quantized))
            converters_of_kind[key].add_tensor(key, name, pattern or name, read)

    def _read(self, saved: Saved, is_quantized: bool) -> Tensor:
        return self.prepare(saved.full()) if is_quantized else saved.full()

    def converted(self) -> Iterator[tuple[str, Tensor]]:
        """The other tensors, in full, and so one at a time."""
        for first, converter in self._converters.items():
            for key, value in converter.convert(first, model=self._model, config=self._model.config).items():
                yield key, value[0] if isinstance(value, list) else value

    def used_rules(self) -> list[Any]:
        return [rule for rule in self._rules if rule.was_used()]

    def close(self) -> None:
        self._source.close()
