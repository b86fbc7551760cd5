"""Calls a function in the form of TRL's rewards, which takes a list for each field and returns a list of scores."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import cache
from itertools import chain
from typing import Any

from recipe_components.data.fields import folded
from recipe_components.data.shapes import Conversation
from recipe_components.evaluation.cases import Answer, Case


def fields_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """A column headed `Answer` also goes by `answer`, as it does in a prompt."""
    return {folded(name): value for name, value in row.items()} | dict(row)


def lists_of(cases: Sequence[Case], answers: Sequence[Answer]) -> dict[str, list[Any]]:
    """Return copies, so that a function which changes them does not change what the next one gets."""
    rows = [fields_of(case.row) for case in cases]
    lists = {name: [deepcopy(row.get(name)) for row in rows] for name in dict.fromkeys(chain(*rows))}
    lists["prompts"] = [
        deepcopy(own.request.messages) if isinstance(own.request, Conversation) else own.prompt for own in cases
    ]
    lists["completion_ids"] = [list(own.tokens) for own in answers]
    return lists | {"completions": list(map(_completion, cases, answers))}


def _completion(case: Case, answer: Answer) -> Any:
    if not isinstance(case.request, Conversation):
        return answer.completion
    calls = [{"type": "function", "function": deepcopy(call)} for call in answer.words.calls]
    return [{"role": "assistant", "content": answer.completion} | ({"tool_calls": calls} if calls else {})]


def call_with(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Pass the arguments that the function takes, and wait for it if it is a coroutine."""
    parameters = inspect.signature(function).parameters
    takes_any = any(own.kind is own.VAR_KEYWORD for own in parameters.values())
    scores = function(**{name: item for name, item in arguments.items() if takes_any or name in parameters})
    if inspect.iscoroutine(scores):
        scores = asyncio.run_coroutine_threadsafe(scores, _event_loop()).result()
    is_list = isinstance(scores := _plain(scores), Iterable) and not isinstance(scores, str | Mapping)
    return list(map(_plain, scores)) if is_list else scores


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One serves all calls, since a function's semaphores and clients stay bound to the first that they meet."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rewards", daemon=True).start()
    return loop
