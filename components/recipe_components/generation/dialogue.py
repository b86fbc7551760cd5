"""One model's side of a conversation."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from recipe_components.data.messages import Message, Tools
from recipe_components.data.prompter import Prompt, Prompter
from recipe_components.data.shapes import Conversation
from recipe_components.generation.decoding import Decoder, Reply

# A typed text, or a row like those of the data.
Given = str | Mapping[str, Any]


@dataclass
class Speaker:
    """Each speaker goes on from its own replies.

    Attributes:
        turn: Gives the context in which its model replies.
        awaited: The tools that it has called, whose results are the next things that it hears.
    """

    prompter: Prompter
    system: str | None
    tools: Tools
    images: Sequence[Any]
    decoder: Decoder
    turn: Callable[[], AbstractContextManager[Any]] = nullcontext
    history: list[Message] = field(default_factory=list)
    awaited: list[str] = field(default_factory=list)

    def hear(self, given: Given) -> Prompt | None:
        """Return the prompt for the next reply, or None while a call still lacks its result."""
        if self.awaited:
            del self.awaited[0]
            self.history.append({"role": "tool", "content": given})
        else:
            request = self.prompter.read(given, self.system, self.tools)
            if isinstance(request, str):
                return self.prompter.prompt(request, self.images)
            self.history += request.messages[-1:] if self.history else request.messages
            self.tools = request.tools
        return None if self.awaited else self.prompter.prompt(Conversation(self.history, self.tools), self.images)

    def answer(self, prompt: Prompt, show: Callable[[str], None] | None = None) -> Reply:
        with self.turn():
            reply = self.decoder.reply(prompt.inputs, self.prompter.is_plain, show, self.prompter.shown_tokens)
        if not self.prompter.is_plain:
            message, called = self.prompter.parse(reply.text, prompt)
            self.history.append(message)
            self.awaited = [] if reply.is_cut else called
        return reply
