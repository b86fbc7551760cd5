"""Chat templates for a tokenizer that has none, or not the one wanted."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from recipe_engine import OptionError
from recipe_engine.errors import suggest

_NAMED = {
    "chatml": (
        "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    # It needs no token that a base model has not been trained on.
    "plain": (
        "{{ bos_token or '' }}{% for turn in messages %}{{ turn.role | capitalize }}: {{ turn.content }}"
        "{{ eos_token if turn.role == 'assistant' }}\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
    ),
}


def set_chat_template(tokenizer: Any, given: str) -> Any:
    if given == "chatml" and not {"<|im_start|>", "<|im_end|>"} <= tokenizer.get_vocab().keys():
        raise OptionError("chat_template", "is chatml, but the tokenizer lacks its control tokens. Use plain.")
    tokenizer.chat_template = _NAMED.get(given) or (given if "{{" in given else _read(given))
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise OptionError("chat_template", f"is not valid Jinja at its line {error.lineno}: {error.message}") from error
    except Exception:  # It may rightly refuse this conversation. Whether it suits the data is found row by row.
        pass
    return tokenizer


def _read(path: str) -> str:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        hint = suggest(path, _NAMED, f"Name a UTF-8 Jinja file, or {' or '.join(_NAMED)}.")
        raise OptionError("chat_template", f"is {path}, which cannot be read.{hint}") from error
    if "{{" not in text or path.endswith(".json"):
        raise OptionError("chat_template", f"is {path}, which is not a Jinja template. Save the template by itself.")
    return text
