"""Where a chat template keeps a reply's reasoning."""

import re
from typing import NamedTuple

from recipe_components.data.chat.marks import (
    ANSWERING,
    REASONING,
    TEXT,
    TOOLS,
    calling,
    pieces,
    shared_end,
    shared_start,
)
from recipe_components.data.chat.template import ChatTemplate
from recipe_components.data.examples import BadRow
from recipe_components.data.messages import REASONING_KEYS, Message


class Tags(NamedTuple):
    """What stands before and after reasoning, with the white space that goes with it."""

    opening: str
    closing: str


_USUAL = Tags("<think>\n", "\n</think>\n\n")
_AROUND_A_MENTION = re.compile(r"""[ `"'(][ `"').,]?""")


class Words(NamedTuple):
    """What a reply says, besides its calls."""

    reasoning: str
    text: str


def with_reasoning(message: Message, reasoning: str) -> Message:
    """Return the message with this reasoning under every key that a template may read, or under none if it is empty."""
    rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return rest | dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else rest


class ReasoningForm:
    """What a template does with reasoning.

    Attributes:
        reads_key: It writes reasoning that a message has under a key, at least beside a call.
        is_switched_off: Its generation prompt closes the reasoning, so the model gets no place for any.
        keeps_inline: Reasoning at the start of a reply's content comes out as the model would write it.
    """

    def __init__(self, template: ChatTemplate) -> None:
        prompt = template.after_request(for_reply=True)
        by_key = template.after_request(with_reasoning(ANSWERING, REASONING))
        self.knows_think_tags = "think>" in template.source
        learned = _tags_around_key(template, ANSWERING) or _tags_around_key(template, calling())
        self.reads_key = learned is not None
        # With reasoning switched on, the prompt no longer shows its tags.
        found = (learned, _tags_in_prompt(template), _tags_in_prompt(template.with_variables({})))
        usable = (tags for tags in found if tags and all(tag.strip() for tag in tags))
        self.tags = _USUAL if self.knows_think_tags else next(usable, _USUAL)
        self._bare_tags = list(dict.fromkeys(Tags(*map(str.strip, tags)) for tags in (self.tags, _USUAL)))
        opening, closing = map(re.escape, self._bare_tags[0])
        self.empty_block = re.compile(rf"\s*(?:{opening})?\s*{closing}")
        self.is_switched_off = self.closes(prompt) and not (REASONING in by_key and by_key.startswith(prompt))
        inline = template.after_request(ANSWERING | {"content": _USUAL.opening + REASONING + _USUAL.closing + TEXT})
        as_by_key = "".join(inline.split()) == "".join(by_key.split()) and inline.startswith(prompt)
        has_no_other_form = self.tags == _USUAL and not self.reads_key and inline.count("think>") <= 2
        self.keeps_inline = not self.is_switched_off and (as_by_key or has_no_other_form)

    def opens(self, prompt: str) -> bool:
        return prompt[-200:].rstrip().endswith(self.tags.opening.strip())

    def closes(self, prompt: str) -> bool:
        return prompt[-200:].rstrip().endswith(self.tags.closing.strip())

    def words_of(self, reply: Message) -> Words:
        given, inline = reply.get(REASONING_KEYS[0], "").strip(), self._inline(reply)
        if inline and given and inline.reasoning not in ("", given):
            raise BadRow("a reply has reasoning both in a field and in its content, and the two differ. Keep one.")
        return Words(given or inline.reasoning, inline.text) if inline else Words(given, reply["content"])

    def as_read(self, message: Message) -> Message:
        """Return a message with any reasoning where the template looks for it."""
        if message["role"] != "assistant":
            return message
        given = message.get(REASONING_KEYS[0], "")
        if not self._inline(message):
            return with_reasoning(message, given) if given.strip() else self._as_text(message)
        words = self.words_of(message)
        # Many templates cut the content at its last closing tag, and would lose what stands before a second one.
        if self.keeps_inline and not given.strip() and not (self.reads_key and _USUAL.closing.strip() in words.text):
            return message
        return with_reasoning(message | {"content": words.text}, words.reasoning)

    def without(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        return self._as_text(with_reasoning(message | {"content": self.words_of(message).text}, ""))

    def before(self, answer: str, reasoning: str, prompt: str) -> str:
        """Put reasoning before what the template writes for a reply that has none."""
        empty = self.empty_block.match(answer)
        if empty and self.opens(prompt):
            return reasoning + answer
        rest = answer[empty.end() if empty else 0 :].lstrip()
        space = answer[: len(answer) - len(answer.lstrip())]
        return ("" if self.opens(prompt) else space + self.tags.opening) + reasoning + self.tags.closing + rest

    def closed(self, answer: str, prompt: str) -> str:
        """Close the reasoning that the prompt has opened, for a reply that has none."""
        if self.opens(prompt) and not self.empty_block.match(answer):
            return self.tags.closing.lstrip() + answer.lstrip()
        return answer

    def _as_text(self, reply: Message) -> Message:
        """Keep a template from looking for reasoning in the content, by giving it an empty one under each key."""
        return reply | dict.fromkeys(REASONING_KEYS, "") if _USUAL.closing.strip() in reply["content"] else reply

    def is_left_open(self, reply: Message) -> bool:
        """Tell whether a reply starts with reasoning that never ends, as when it was cut off."""
        return reply["content"].lstrip().startswith(self.tags.opening.strip()) and not self._inline(reply)

    def _inline(self, reply: Message) -> Words | None:
        for opening, closing in self._bare_tags:
            reasoning, found, text = reply["content"].partition(closing)
            if not found:
                continue
            if reasoning.lstrip().startswith(opening):
                return Words(reasoning.lstrip().removeprefix(opening).strip(), text.lstrip())
            # A model whose prompt opens the reasoning writes only the closing tag, and its replies are stored so.
            is_mention = opening in reasoning or _AROUND_A_MENTION.fullmatch(reasoning[-1:] + text[:1])
            if self.knows_think_tags and not is_mention and not reply.get(REASONING_KEYS[0], "").strip():
                return Words(reasoning.strip(), text.lstrip())
        return None


def switch_for_reasoning(template: ChatTemplate) -> str | None:
    """Return the name of a template variable that, when true, gives the model a place to reason."""
    for name in dict.fromkeys(re.findall(r"\b[a-z_]*(?:think|reason)[a-z_]*\b", template.source)):
        if name not in template.variables:
            switched = template.with_variables({**template.variables, name: True})
            if switched.after_request(for_reply=True) and not ReasoningForm(switched).is_switched_off:
                return name
    return None


def _tags_around_key(template: ChatTemplate, reply: Message) -> Tags | None:
    """Find what the template adds to a reply when it has reasoning."""
    tools = TOOLS if "tool_calls" in reply else None
    before, found, after = template.after_request(with_reasoning(reply, REASONING), tools=tools).partition(REASONING)
    if not found:
        return None
    plain = template.after_request(reply, tools=tools)
    prompt, closing = template.after_request(for_reply=True), "".join(pieces(after.lstrip())[:1])
    if prompt.split() == f"{before} {closing}".split() and (opening := re.search(r"[<\[][^<\[]*$", before)):
        # Both the prompt and a reply without reasoning have the tags, with nothing between them.
        return Tags(opening[0], after.partition(closing)[0] + closing)
    end = shared_end(after, plain)
    return Tags(before.removeprefix(shared_start(before, plain.removesuffix(end))), after.removesuffix(end))


def _tags_in_prompt(template: ChatTemplate) -> Tags | None:
    """Find the tags of an empty reasoning that the generation prompt ends with."""
    prompt = template.after_request(for_reply=True)
    *opening, closing = pieces(prompt.removeprefix(shared_start(prompt, template.after_request(ANSWERING)))) or [""]
    is_reasoning = closing.strip() and re.search("think|thought|reason", "".join(opening), re.IGNORECASE)
    return Tags("".join(opening), f"\n{closing}") if is_reasoning else None
