"""Conversations in OpenAI's and ShareGPT's spellings, as the messages that chat templates expect."""

from typing import Any

from recipe_components.data.examples import MAX_MESSAGES, BadRow
from recipe_components.data.fields import as_text, by_folded_name, folded, is_absent
from recipe_components.data.json_files import parse_json
from recipe_engine.errors import suggest

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


def as_list(value: Any, what: str) -> list[Any]:
    """A table holds a list as JSON text."""
    if is_absent(value):
        return []
    value = parse_json(value, what) if isinstance(value, str) else value
    if not isinstance(value, list):
        raise BadRow(f"{what} must be a list.")
    return value


def read_messages(value: Any, what: str) -> list[Message]:
    """Return messages that each have a standard `role`, text as their `content`, and a `weight` of 0 or 1."""
    turns = as_list(value, what)
    if len(turns) > MAX_MESSAGES:
        raise BadRow(f"{what} has {len(turns):,} messages, over the limit of {MAX_MESSAGES:,}. Split it.")
    return [_read_message(turn, f"message {number}") for number, turn in enumerate(turns, 1)]


def read_tools(value: Any) -> list[Any] | None:
    tools = as_list(value, "tools")
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("each of the tools must be an object that describes a function.")
    return [
        tool if "function" in tool or "name" not in tool else {"type": "function", "function": tool} for tool in tools
    ] or None


def _read_message(turn: Any, what: str) -> Message:
    if not isinstance(turn, dict):
        raise BadRow(f"{what} must be an object with a role and content.")
    message = {name: value for name, value in by_folded_name(turn).items() if value is not None}
    speaker = folded(message.pop("role", None) or message.pop("from", ""))
    if speaker not in _ROLES:
        hint = suggest(speaker, _ROLES, "Use system, user, assistant or tool.")
        raise BadRow(f'{what} has the unknown role "{speaker}".{hint}' if speaker else f"{what} has no role.")
    content = message.pop("content") if "content" in message else message.pop("value", None)
    calls = as_list(message.pop("tool_calls", None), f"tool_calls in {what}")
    if "function_call" in message:
        calls = [message.pop("function_call")]
    if speaker == "function_call":
        called = parse_json(content, f"the call in {what}") if isinstance(content, str) else content
        calls, content = called if isinstance(called, list) else [called], None
    if calls:
        if _ROLES[speaker] != "assistant":
            raise BadRow(f"{what} has tool_calls, but is not from the assistant.")
        message["tool_calls"] = [_read_call(call, what) for call in calls]
    elif content is None:
        raise BadRow(f"{what} has null or no content. Only a message with tool_calls may.")
    weight = message.get("weight", 1)
    if weight not in (0, 1):
        raise BadRow(f"{what} has the weight {weight!r}. Use 1 to teach it or 0 not to.")
    return message | {"role": _ROLES[speaker], "content": _read_content(content, what), "weight": int(weight)}


def _read_content(content: Any, what: str) -> str:
    if not isinstance(content, list):
        return as_text(content, f"the content of {what}")
    texts = []
    for part in content:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind not in ("text", "input_text", "output_text") or (isinstance(part, dict) and "text" not in part):
            raise BadRow(f'{what} has a part of type "{kind}" with no text. For images, use data.ImageTextDataset.')
        texts.append(as_text(part["text"] if isinstance(part, dict) else part, f"a part of {what}"))
    return "".join(texts)


def _read_call(call: Any, what: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call in {what} has no function name.")
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, f"the text of the arguments in {what}")
    identity = {"id": call["id"]} if "id" in call else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
