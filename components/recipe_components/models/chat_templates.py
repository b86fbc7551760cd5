"""Chat templates for a tokenizer that has none, or not the one wanted."""

import json
from pathlib import Path
from typing import Any

import xxhash
from jinja2 import TemplateSyntaxError

from recipe_components.models.new_tokens import add_to_tokenizer
from recipe_engine import OptionError
from recipe_engine.errors import suggest

_CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
# Calls are written in the form that most servers can parse: a JSON object between tool_call tags.
_TOOLS = """
{%- set has_system = messages and messages[0].role == 'system' -%}
{%- macro offered() -%}
    {{- messages[0].content + '\\n\\n' if has_system and messages[0].content -}}
    {{- 'Tools that you can call:' -}}
    {%- for tool in tools %}{{ '\\n' + (tool.function if tool.function is defined else tool) | tojson }}{% endfor -%}
{%- endmacro -%}
{%- macro said(turn) -%}
    {{- turn.content or '' -}}
    {%- for call in turn.tool_calls or [] -%}
        {%- set called = call.function if call.function is defined else call -%}
        {{- '\\n' if turn.content or not loop.first -}}
        {{- '<tool_call>\\n{"name": ' + called.name | tojson + ', "arguments": ' -}}
        {{- called.arguments if called.arguments is string else (called.arguments or {}) | tojson -}}
        {{- '}\\n</tool_call>' -}}
    {%- endfor -%}
{%- endmacro -%}
{%- set turns = messages[1:] if tools and has_system else messages -%}
""".lstrip()

_NAMED = {
    "chatml": _TOOLS
    + (
        "{% if tools %}<|im_start|>system\n{{ offered() }}<|im_end|>\n{% endif %}"
        "{% for turn in turns %}<|im_start|>{{ turn.role }}\n{{ said(turn) }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    # It needs no token that a base model has not been trained on.
    "plain": _TOOLS
    + (
        "{{ bos_token or '' }}{% if tools %}System: {{ offered() }}\n{% endif %}"
        "{% for turn in turns %}{{ turn.role | capitalize }}: {{ said(turn) }}"
        "{{ eos_token if turn.role == 'assistant' }}\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
    ),
}


def set_chat_template(tokenizer: Any, given: str) -> Any:
    if given == "chatml" and (lacking := [own for own in _CHATML_TOKENS if own not in tokenizer.get_vocab()]):
        add_to_tokenizer(tokenizer, lacking, is_special=True)
    tokenizer.chat_template = _NAMED.get(given) or (given if "{{" in given else _read(given))
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)
    except TemplateSyntaxError as error:
        raise OptionError("chat_template", f"is not valid Jinja at its line {error.lineno}: {error.message}") from error
    except Exception:  # It may rightly refuse this conversation. Whether it suits the data is found row by row.
        pass
    return tokenizer


def template_hash(tokenizer: object) -> str:
    """Hash the chat template of any tokenizer, or its having none."""
    template = json.dumps(getattr(tokenizer, "chat_template", None), sort_keys=True, default=str)
    return xxhash.xxh3_64_hexdigest(template.encode())


def _read(path: str) -> str:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        hint = suggest(path, _NAMED, f"Name a UTF-8 Jinja file, or {' or '.join(_NAMED)}.")
        raise OptionError("chat_template", f"is {path}, which cannot be read.{hint}") from error
    if "{{" not in text or path.endswith(".json"):
        raise OptionError("chat_template", f"is {path}, which is not a Jinja template. Save the template by itself.")
    return text
