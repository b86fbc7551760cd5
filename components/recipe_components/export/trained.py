"""What every kind of result is written from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from recipe_components.building import BuiltModel
from recipe_components.data.prompting import Prompting
from recipe_components.export.record import Record
from recipe_components.lm.generation import stop_tokens_for
from recipe_components.models.info import ModelInfo
from recipe_components.models.pretrained import Document
from recipe_engine import Recipe
from recipe_engine.declarations import BaseIdentity


@dataclass(frozen=True)
class Trained:
    """A run's model at one step, with all that goes into a result besides its weights.

    Attributes:
        folder: The run's.
        data_stop_tokens: The tokens that the replies of the training data end with.
        prompt_style: What the prompts of the training data had in common.
        base: The identity of the base model, if it has one.
    """

    model: BuiltModel
    tokenizer: Any
    processor: Any
    recipe: Recipe
    folder: Path
    step: int
    data_stop_tokens: Sequence[int]
    prompt_style: Mapping[str, Any]
    base: BaseIdentity | None

    @cached_property
    def prompting(self) -> Prompting:
        """It is published, so it has only those template variables that the template reads."""
        own, template = Prompting.of(self.recipe, self.prompt_style), str(getattr(self.tokenizer, "chat_template", ""))
        read = {name: value for name, value in own.template_variables.items() if name in template}
        return replace(own, template_variables=read)

    @property
    def has_stock_tokenizer(self) -> bool:
        """Whether its tokenizer is one of transformers'. A run may have none, or a user's own."""
        from transformers import PreTrainedTokenizerBase

        return isinstance(self.tokenizer, PreTrainedTokenizerBase)

    @property
    def stop_tokens(self) -> list[int]:
        """All the tokens at which the run's own `generate` stops."""
        end = self.tokenizer.eos_token_id if self.has_stock_tokenizer else None
        return stop_tokens_for(self.model.module, [end, *self.data_stop_tokens])

    @property
    def config_changes(self) -> Document:
        """The settings of the base's config that the run changed."""
        pretrained = self.model.source.pretrained
        return pretrained.changes_in(ModelInfo(self.model.module).config) if pretrained else {}

    @property
    def record(self) -> Record:
        return Record(self.step, self.base.fingerprint if self.base else None, self.config_changes, self.prompting)
