"""How a transformers model's weights lie in its files, by transformers' own renaming and conversion rules."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from recipe_engine import OptionError
from recipe_engine.errors import first_line

Shapes = Mapping[str, Sequence[int]]


@dataclass
class Conversion:
    """Tensors of the files that the model holds in another form, such as experts that it stacks into one.

    Attributes:
        patterns: The keys in the files, in natural order, each with the rule's pattern that it matches.
    """

    model: Any
    rule: Any
    name: str
    patterns: dict[str, str]
    file_shapes: Shapes

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the model's weights that it makes, by name."""
        try:
            made = self.for_model(lambda key: torch.empty(self.file_shapes[key], device="meta"))
        except (RuntimeError, ValueError, KeyError) as error:
            raise OptionError("", f"has files from which {self.name} cannot be made: {first_line(error)}.") from error
        return {name: tuple(value.shape) for name, value in made.items()}

    def for_model(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = deepcopy(self.rule)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.name, key, pattern, partial(read, key))
        results = converter.convert(self.name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}

    def keys_by_expert(self) -> list[tuple[str, ...]]:
        """Return the keys whose rows make each expert's matrix, if all that it does is to join and stack those."""
        if self._steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
            return []
        by_part = ([key for key, own in self.patterns.items() if own == part] for part in self.rule.source_patterns)
        return list(zip(*filter(None, by_part), strict=True))

    def for_files(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Undo it. transformers gives its usual keys, which may differ from the files' in a prefix but not in order."""
        made = revert_weight_conversion(self.model, {name: read(name) for name in self.shapes})
        parts = dict(zip(self.patterns, (made[key] for key in sorted(made, key=dot_natural_key)), strict=True))
        # A rule that goes by shapes finds the model's own to be right, and does not turn it back.
        return {
            key: own.mT if self.turns and own.shape != tuple(self.file_shapes[key]) else own
            for key, own in parts.items()
        }

    @property
    def _steps(self) -> list[tuple[str, Any]]:
        return [(type(step).__name__, getattr(step, "dim", None)) for step in self.rule.operations]

    @property
    def turns(self) -> bool:
        """Whether all that it does is to transpose each expert's matrix, if the shapes call for that."""
        return self._steps == [("Transpose", None)] and self.rule.operations[0].check_dims


class FileLayout:
    """Matches the keys of files with the `expected` weights of a model.

    Attributes:
        names: For each key that holds a weight as it is, that weight's name.
        unused: The keys that the model has no place for, each with the name that it would have.
    """

    def __init__(self, model: Any, file_shapes: Shapes, expected: Mapping[str, Any]) -> None:
        model = _as_it_is_now(model, expected)
        rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self.names: dict[str, str] = {}
        self.unused: dict[str, str] = {}
        self.conversions: list[Conversion] = []
        to_convert: dict[str, dict[str, str]] = defaultdict(dict)
        # In natural order, because experts are stacked in the order in which they are collected.
        for key in sorted(file_shapes, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
            if name not in expected and key in expected:
                name, pattern = key, None
            if name not in expected:
                self.unused[key] = name
            elif pattern is None:
                self.names[key] = name
            else:
                to_convert[name][key] = pattern
        for name, patterns in to_convert.items():
            rule = next(rule for rule in converters if next(iter(patterns.values())) in rule.source_patterns)
            self.conversions.append(Conversion(model, rule, name, patterns, file_shapes))

    @classmethod
    def usual(cls, model: Any, shapes: Shapes) -> "FileLayout":
        """Return the layout in which transformers would save weights of these names and shapes."""
        on_meta = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        saved = revert_weight_conversion(_as_it_is_now(model, on_meta), on_meta)
        return cls(model, {key: item.shape for key, item in saved.items()}, on_meta)


def _as_it_is_now(model: Any, expected: Mapping[str, Any]) -> Any:
    """Some rules look up a parameter's shape, which an adapter or a quantization may have hidden by then."""
    forms = {name: (item.shape, item.dtype) for name, item in expected.items() if isinstance(item, Tensor)}
    view = copy(model)
    view.get_parameter = lambda name: torch.empty(forms[name][0], dtype=forms[name][1], device="meta")
    return view
