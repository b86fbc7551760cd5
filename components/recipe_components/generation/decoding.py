"""A model's reply as text."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import nn

from recipe_components.generation.text_stream import TextStream
from recipe_components.lm.generation import GenerationSettings, generate, stop_tokens_for
from recipe_engine import Mesh
from recipe_engine.rng import Generators


class Reply(NamedTuple):
    text: str
    is_cut: bool
    token_count: int = 0


class Request(NamedTuple):
    """A prompt as the model's arguments for one row, with the seed of the reply's draws."""

    inputs: Mapping[str, Any]
    seed: int = 0


@dataclass
class Decoder:
    """Replies to one prompt at a time. The tokenizer's own end token also stops a reply."""

    model: nn.Module
    tokenizer: Any
    mesh: Mesh
    settings: GenerationSettings
    stop_strings: Collection[str] = ()

    def replies(
        self, requests: Iterable[Request], is_plain: bool, shown_tokens: Collection[int] = ()
    ) -> Iterator[tuple[int, Reply]]:
        """Yield each reply as it is finished, with its request's number."""
        for number, request in enumerate(requests):
            (generators := Generators(self.mesh.device)).seed(request.seed)
            with generators.preserved():
                reply = self.reply(request.inputs, is_plain, None, shown_tokens)
            yield number, reply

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
        return Reply(stream.text, completion.is_cut, len(completion.tokens))
