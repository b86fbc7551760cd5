"""Calls a function in the form of TRL's rewards, which takes a list for each field and returns a list of scores."""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from typing import Any

from recipe_components.data.shapes import Conversation
from recipe_components.evaluation.cases import Answer, Case

_LISTS = ("prompts", "completions", "completion_ids")


def takes_lists(parameters: Mapping[str, inspect.Parameter]) -> bool:
    kinds = [own.kind for own in parameters.values()]
    return not parameters.keys().isdisjoint(_LISTS) or kinds == [inspect.Parameter.VAR_KEYWORD]


def lists_of(cases: Sequence[Case], answers: Sequence[Answer]) -> dict[str, list[Any]]:
    """Return copies, so that a function which changes them does not change what the next one gets."""
    names = dict.fromkeys(name for case in cases for name in case.row)
    lists = {name: [deepcopy(case.row.get(name)) for case in cases] for name in names}
    lists["prompts"] = [
        deepcopy(own.request.messages) if isinstance(own.request, Conversation) else own.prompt for own in cases
    ]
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
        with ThreadPoolExecutor(1) as apart:  # In a notebook, this thread has an event loop already.
            scores = apart.submit(asyncio.run, scores).result()
    scores = scores.tolist() if hasattr(scores, "tolist") else scores
    return list(scores) if isinstance(scores, Iterable) and not isinstance(scores, str | Mapping) else scores
