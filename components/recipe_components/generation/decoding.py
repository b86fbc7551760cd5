"""A model's reply as text."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import nn

from recipe_components.generation.text_stream import ReplyFormat, TextStream
from recipe_components.lm.generation import Completion, GenerationSettings, Task, complete, completions, stop_tokens_for
from recipe_components.models.info import ModelInfo
from recipe_engine import Mesh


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
    """Replies to prompts. The tokenizer's own end token also stops a reply.

    Attributes:
        stop_strings: A reply ends before the first of these, or of those in the model's generation config if its
            logits processors are applied.
    """

    model: nn.Module
    tokenizer: Any
    mesh: Mesh
    settings: GenerationSettings
    stop_strings: Collection[str] = ()

    def replies(
        self, requests: Iterable[Request], is_plain: bool, shown_tokens: Collection[int] = ()
    ) -> Iterator[tuple[int, Reply]]:
        """Yield each reply as it is finished, with its request's number.

        Requests are read about one batch ahead. An error in one is raised once all those before it have their replies.
        """
        for number, text, completion in self.completions(requests, is_plain, shown_tokens):
            yield number, Reply(text, completion.is_cut, len(completion.tokens))

    def completions(
        self, requests: Iterable[Request], is_plain: bool, shown_tokens: Collection[int] = ()
    ) -> Iterator[tuple[int, str, Completion]]:
        """Do as `replies` does, and yield each one's text with the tokens that were drawn."""
        settings, form = self._prepared(is_plain, shown_tokens)
        streams: dict[int, TextStream] = {}

        def tasks() -> Iterator[Task]:
            for number, (inputs, seed) in enumerate(requests):
                streams[number] = TextStream(form, inputs["input_ids"][0].tolist())
                yield Task(inputs, seed, streams[number].put)

        for number, completion in completions(self.model, self.mesh, tasks(), settings):
            yield number, streams.pop(number).end(completion.tokens), completion

    def reply(
        self,
        inputs: Mapping[str, Any],
        is_plain: bool,
        show: Callable[[str], None] | None = None,
        shown_tokens: Collection[int] = (),
    ) -> Reply:
        """Generate a reply, with draws from the global generator.

        `show` gets the text as it comes, with no control token but `shown_tokens`, and no part of a stop string.
        """
        settings, form = self._prepared(is_plain, shown_tokens)
        stream = TextStream(form, inputs["input_ids"][0].tolist(), show)
        tokens, is_cut = complete(self.model, self.mesh, Task(inputs, None, stream.put), settings)
        return Reply(stream.end(tokens), is_cut, len(tokens))

    def _prepared(self, is_plain: bool, shown_tokens: Collection[int]) -> tuple[GenerationSettings, ReplyFormat]:
        stops = stop_tokens_for(self.model, [self.tokenizer.eos_token_id, *self.settings.stop_tokens])
        config = ModelInfo(self.model).generation_config if self.settings.logits_processors else None
        given = self.stop_strings, getattr(config, "stop_strings", None) or ()
        strings = [string for own in given for string in ([own] if isinstance(own, str) else own)]
        form = ReplyFormat(self.tokenizer, stops, is_plain, shown_tokens, strings)
        return replace(self.settings, stop_tokens=stops, vocabulary=len(self.tokenizer)), form
