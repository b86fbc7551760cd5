"""Refuses a reply that would not be trained on word for word, or whose prompt lacks a part of the conversation."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from recipe_components.data.chat.marks import ANY_MARK, KEY, REASONING, TEXT, TOOL, mark
from recipe_components.data.chat.reasoning import Words
from recipe_components.data.chat.template import OTHER_TEMPLATE
from recipe_components.data.examples import BadRow
from recipe_components.data.messages import Message, Tools


def check_marked_prompt(prompt: str, context: Sequence[Message], tools: Tools) -> None:
    """Earlier replies are not looked for, since a template may rightly shorten those in use too."""
    if tools and TOOL not in prompt:
        raise BadRow(f"the chat template ignores `tools`, so the model would not see them. {OTHER_TEMPLATE}")
    found = set(ANY_MARK.findall(prompt))
    for number, message in enumerate(context, 1):
        if message["role"] != "assistant" and message["content"] and message["content"] not in found:
            raise BadRow(
                f'the chat template leaves out messages from "{message["role"]}", such as message {number}. '
                f"Remove them. {OTHER_TEMPLATE}"
            )


def check_marked_reply(completion: str, words: Words, call_count: int, stops: Sequence[str], number: int) -> None:
    """Check what the model is to write for a reply whose words are marks. `stops` would each end it."""
    found = Counter(ANY_MARK.findall(completion))
    names, values = ([mark(f"{part}{call}") for call in range(call_count)] for part in ("name", "value"))
    once = [*filter(None, words), *values]
    if not {*names, *values} <= {*found}:
        fault = "all but one of its tool_calls" if {*names} & {*found} and call_count > 1 else "tool_calls"
        raise BadRow(f"the chat template ignores {fault}, which message {number} has. {OTHER_TEMPLATE}")
    if f"{{'{KEY}':" in completion:
        raise BadRow(f"the chat template writes a call's arguments as Python, not as JSON. {OTHER_TEMPLATE}")
    if call_count and words.text and TEXT not in found:
        raise BadRow(
            f"the chat template leaves out the text beside the call in message {number}. Remove it. {OTHER_TEMPLATE}"
        )
    if any(found[word] != 1 for word in once):
        fault = "repeats" if {*once} <= {*found} else "drops or rewrites"
        raise BadRow(f"the chat template {fault} the reply in message {number}. {OTHER_TEMPLATE}")
    if {*found} - {TEXT, REASONING, KEY, *names, *values}:
        raise BadRow(f"the chat template writes other messages into the reply in message {number}. {OTHER_TEMPLATE}")
    if early := next((stop for stop in stops if stop in completion.removesuffix(stops[0])), None):
        raise BadRow(
            f"the chat template writes {early} inside the reply in message {number}, so the model would stop there. "
            f"{OTHER_TEMPLATE}"
        )


def check_reply(completion: str, words: Words, reply: Message, stop: str, number: int) -> None:
    """Check the real words too, since a template may treat a text by what it holds."""
    texts = [*words, *(text for call in reply.get("tool_calls", ()) for text in _texts_in(call["function"]))]
    if lost := next((text for text in texts if not has_words(completion, text)), None):
        raise BadRow(f"the chat template drops a part of {lost[:40]!r} in message {number}. {OTHER_TEMPLATE}")
    if "</think>" in words.text and words.text.strip() not in completion:
        raise BadRow(f"the chat template takes the </think> in message {number}'s text for a tag. {OTHER_TEMPLATE}")
    if not completion.endswith(stop):
        raise BadRow(
            f"the chat template gives no way to tell where the reply in message {number} ends. {OTHER_TEMPLATE}"
        )


def has_words(written: str, text: str) -> bool:
    """Tell whether all of a text's words are there in their order. A template may trim or escape what is between."""
    if text.strip() in written:
        return True
    place = 0
    for word in re.findall(r"\w+", text):
        if (found := _first_of({word, json.dumps(word)[1:-1]}, written, place)) is None:
            return False
        place = found + len(word)
    return True


def _first_of(forms: set[str], text: str, start: int) -> int | None:
    """Look nearby first, or each word would have the whole text searched for the form that it is not written in."""
    reach = 64
    while not (found := [at for form in forms if (at := text.find(form, start, start + reach + len(form))) >= 0]):
        if start + reach >= len(text):
            return None
        reach *= 4
    return min(found)


def _texts_in(function: dict[str, Any]) -> Iterator[str]:
    values = [function["name"], function["arguments"]]
    for value in values:
        if isinstance(value, dict):
            values += [*value, *value.values()]
        elif isinstance(value, list):
            values += value
        elif isinstance(value, str):
            yield value
