"""The token that a reply ends in, and that the model must stop on."""

import re
from typing import NamedTuple

from recipe_components.data.chat.marks import (
    ANSWERING,
    ANY_MARK,
    ASKING,
    REQUEST,
    RESULT,
    RETURNING,
    TEXT,
    TOOLS,
    calling,
    shared_start,
)
from recipe_components.data.chat.template import OTHER_TEMPLATE, ChatTemplate
from recipe_components.data.examples import BadRow


class Ending(NamedTuple):
    """How a rendered reply is made to end in its stop token.

    Attributes:
        beyond: What the template writes after that token, and the model never does.
        added: What is appended where the template writes no such token.
    """

    stop: str
    beyond: str = ""
    added: str = ""

    def applied_to(self, reply: str) -> str:
        return reply.removesuffix(self.beyond) + self.added


class Endings:
    def __init__(self, template: ChatTemplate) -> None:
        self.template, self.control_token = template, template.control_token
        self.tail = template.after_request(ANSWERING).rpartition(TEXT)[2]
        self.between_turns = template.tried([ASKING, ANSWERING, ASKING]).partition(TEXT)[2].partition(REQUEST)[0]
        self.usual = self._usual_stop()

    def _usual_stop(self) -> str | None:
        """Choose the stop among the control tokens that follow a reply of plain text."""
        if not (first := self.control_token.search(self.tail)):
            return None
        # A turn may close with several tokens, of which the earlier ones only close a part of it. What follows the
        # last reply and no other, such as the end of the document or the header of a next reply, is not the turn's.
        prompt = self.template.after_request(for_reply=True)
        is_followed_by_header = self.tail.endswith(prompt) or prompt.endswith(self.tail[first.end() :].strip() or "\0")
        closing = self.control_token.findall(shared_start(self.tail, self.between_turns))
        closing = [token for token in closing if token != self.template.tokenizer.bos_token]
        if is_followed_by_header or not closing:
            return first[0]
        return self.template.tokenizer.eos_token if self.template.tokenizer.eos_token in closing else closing[-1]

    def of(self, marked: str, is_answered_by_tool: bool) -> Ending:
        """Find the ending of a reply whose words are marks."""
        tail = ANY_MARK.split(marked)[-1]
        if self.usual and self.usual in tail:
            return Ending(self.usual, beyond=tail.partition(self.usual)[2])
        if self.usual:  # A call may end in a token of its own.
            tail = tail.removesuffix(beyond := self.tail.partition(self.usual)[2])
            beyond = beyond if marked.endswith(beyond) else ""
            last = [*self.control_token.finditer(tail)][-1:]
            if last and not tail[last[0].end() :].strip():
                return Ending(last[0][0], beyond=tail[last[0].end() :] + beyond)
        return self._next_marker(is_answered_by_tool)

    def _next_marker(self, is_answered_by_tool: bool) -> Ending:
        """The turn ends only with the next role's marker, or with nothing at all."""
        following = self.between_turns.removeprefix(self.tail)
        if is_answered_by_tool:
            called, answered = (
                self.template.after_request(calling(), *more, tools=TOOLS) for more in ([], [RETURNING])
            )
            own, later = (ANY_MARK.split(text.partition(RESULT)[0])[-1] for text in (called, answered))
            following = later.removeprefix(own) if RESULT in answered else following
        if marker := re.match(rf"\s*({self.control_token.pattern})", following):
            return Ending(marker[1], added=marker[0])
        if not (end := self.template.tokenizer.eos_token):
            raise BadRow(f"neither the chat template nor the tokenizer has a token to end a reply. {OTHER_TEMPLATE}")
        return Ending(end, added=end)
