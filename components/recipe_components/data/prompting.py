"""How a run's data was worded, as plain data that can travel with its result."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from recipe_components.data.preference_rows import PreferenceReader
from recipe_components.data.pretraining_dataset import PretrainingDataset
from recipe_components.data.prompt_rows import PromptReader
from recipe_components.data.prompt_style import PromptStyle
from recipe_components.data.shapes import ShapeReader
from recipe_components.data.typed_text import as_prompt_and_completion
from recipe_engine import Recipe


@dataclass(frozen=True)
class Prompting:
    """All that decides how a request becomes a prompt, besides the tokenizer. By default, that of any chat model.

    Attributes:
        columns: The data's option of that name, and so are `format` and `template_variables`.
        has_one_format: The data sets of a mixture agree in their `format`. If not, none is applied.
        is_pretraining: All of the data was running text.
        context: The length of pretraining's examples. The model has never seen tokens that are further apart.
    """

    style: PromptStyle = field(default_factory=PromptStyle)
    columns: dict[str, Any] = field(default_factory=dict)
    format: dict[str, str] = field(default_factory=dict)
    template_variables: dict[str, Any] = field(default_factory=dict)
    has_one_format: bool = True
    drops_reasoning: bool = False
    is_pretraining: bool = False
    context: int | None = None

    @classmethod
    def of(cls, recipe: Recipe, style: Mapping[str, Any]) -> "Prompting":
        """Gather it from a recipe, and from the `prompt_style` of its data."""
        family = recipe.specs["dataset"].family
        datasets = [spec for spec in family if len(spec.family) == 1]
        columns, formats, chat_formats, variables = (
            [dict(own) if isinstance(own := spec.options.get(name), Mapping) else {} for spec in datasets]
            for name in ("columns", "format", "chat_format", "template_variables")
        )
        if not PromptStyle(**style).is_plain:
            formats = [for_chat or own for own, for_chat in zip(formats, chat_formats, strict=True)]
        has_one_format = all(own == formats[0] for own in formats)
        own_style, wording = PromptStyle(**style), (columns[0], formats[0]) if has_one_format else ({}, {})
        if own_style.shape == "text" and (split := as_prompt_and_completion(ShapeReader(*wording))):
            own_style, wording = PromptStyle("prompt/completion", is_plain=True), ({}, dict(split.formats))
        return cls(
            own_style,
            *wording,
            next(filter(None, variables), {}),
            has_one_format,
            drops_reasoning=all(spec.options.get("reasoning") == "drop" for spec in datasets),
            is_pretraining=all(spec.target is PretrainingDataset for spec in datasets),
            context=max(filter(None, (spec.settings.get("sequence_length") for spec in family)), default=None),
        )

    @property
    def variables(self) -> dict[str, Any]:
        """The chat template's variables, with the one that lets the model reason if the data needed that."""
        return self.template_variables | ({self.style.switch: True} if self.style.switch else {})

    def reader(self, columns: Mapping[str, str] | None = None, formats: Mapping[str, str] | None = None) -> ShapeReader:
        """Return what reads further rows as the data's were read: in the wording that is given, or else in its own."""
        wording = (columns or {}, formats or {}) if columns or formats else (self.columns, self.format)
        return (PromptReader if self.style.is_prompts else PreferenceReader)(*wording)

    def is_plain(self, tokenizer: Any) -> bool:
        """Tell whether prompts are text to continue. A tokenizer may bring a template that the data never used."""
        return self.is_pretraining or self.style.is_plain or not tokenizer.chat_template
