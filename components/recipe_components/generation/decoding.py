"""A model's reply as text."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import nn

from recipe_components.generation.text_stream import TextStream
from recipe_components.lm.generation import GenerationSettings, generate, stop_tokens_for
from recipe_engine import Mesh


class Reply(NamedTuple):
    text: str
    is_cut: bool


@dataclass
class Decoder:
    """Replies to one prompt at a time. The tokenizer's own end token also stops a reply."""

    model: nn.Module
    tokenizer: Any
    mesh: Mesh
    settings: GenerationSettings

    def reply(
        self,
        inputs: Mapping[str, Any],
        is_plain: bool,
        show: Callable[[str], None] | None = None,
        shown_tokens: Collection[int] = (),
    ) -> Reply:
        """Generate a reply. `show` gets the text as it comes, with no control token but `shown_tokens`."""
        stops = stop_tokens_for(self.model, [self.tokenizer.eos_token_id, *self.settings.stop_tokens])
        stream = TextStream(self.tokenizer, stops, is_plain, show, shown_tokens)
        settings = replace(self.settings, stop_tokens=stops, vocabulary=len(self.tokenizer))
        (completion,) = generate(self.model, self.mesh, [inputs], settings, stream)
        return Reply(stream.text, completion.is_cut)
