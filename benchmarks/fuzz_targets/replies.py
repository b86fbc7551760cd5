"""What a model has written, read back as a message under each form of reply that trl's chat templates have."""

import functools
import re
from importlib import resources
from pathlib import Path

from recipe_components.data.chat.marks import ANSWERING, REASONING, calling
from recipe_components.data.chat.parsing import ReplyParser
from recipe_components.data.chat.reasoning import with_reasoning
from recipe_components.data.chat.renderer import Renderer
from recipe_components.data.chat.template import ChatTemplate
from recipe_components.models import ByteTokenizer

WORDS = [b"null", b"true", b"NaN", b"[]", b"{}", b'""', b'"\\ud800"', b"1e999", b"<think>", b"</think>", b"\n\n"]

_CONTROL = re.compile(
    r"<[|\uff5c][\w/▁]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_\w+>|</?(?:assistant|s)>|\[/?[A-Z_]{4,}\]"
)
_REPLIES = (with_reasoning(ANSWERING, REASONING), calling(1) | ANSWERING, calling(2))


@functools.cache
def _parsers() -> list[ReplyParser]:
    by_form = {}
    for file in sorted((resources.files("trl") / "chat_templates").iterdir(), key=str):
        if file.name.endswith(".jinja") and "training" not in file.name:
            tokenizer = ByteTokenizer()
            tokenizer.chat_template = file.read_text(encoding="utf-8")
            tokenizer.add_tokens(sorted(set(_CONTROL.findall(tokenizer.chat_template))), special_tokens=True)
            parser = ReplyParser(Renderer(ChatTemplate(tokenizer, {})))
            by_form[tuple(map(parser._written, _REPLIES))] = parser
    return list(by_form.values())


def seeds() -> list[bytes]:
    return [bytes([at]) + parser._written(reply).encode() for at, parser in enumerate(_parsers()) for reply in _REPLIES]


def read(data: bytes, folder: Path) -> None:
    """The first byte chooses the template, and whether the prompt has opened the reasoning."""
    is_opened, number = divmod(int.from_bytes(data[:1]), 128)
    parser = _parsers()[number % len(_parsers())]
    message, called = parser.parse(data[1:].decode(errors="replace"), parser.reasoning.tags.opening * is_opened)
    assert isinstance(message["content"], str)
    assert [call["function"]["name"] for call in message.get("tool_calls", ())] in ([], called)
