"""Score a run's result, a step of it, an export or any model on a task, and show the worst rows.

A row's last reply is the reference, and the rest is the prompt. Each score comes with its 95% interval.

metrics: exact_match, contains, final_number, json_valid, json_fields, tool_name, tool_call, multiple_choice,
perplexity, chrf and rouge_l; for a classifier, accuracy and f1; and your own, as file.py:function.

With --tasks, it scores standard benchmarks through lm-evaluation-harness instead:
  recipe-run eval RUN --tasks arc_easy,gsm8k --num-fewshot 5 --base
"""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from recipe_components.commands.flags import add_prompting_flags, prompting_options
from recipe_components.prompting_options import flag_of
from recipe_engine import RecipeError
from recipe_engine.cli.arguments import Parser
from recipe_engine.cli.messages import adopt_library_loggers

_FOR_TASKS = ("num_fewshot", "include_path", "max_length", "confirm_run_unsafe_code")


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--data", metavar="FILE", type=Path, help="the rows (default: the run's validation data)")
    add("--metric", metavar="NAME", nargs="+", action="extend", default=[], help="default: those that suit the rows")
    add("--base", action="store_true", help="also score the model that it was trained from, and give the difference")
    add("--to", metavar="FILE", type=Path, help="keep each row with its reply and scores, a line of JSON each")
    add("--json", action="store_true", help="print the scores as JSON")
    add("--worst", metavar="N", type=int, default=3, help="how many of the worst rows to show (default: 3)")
    add_prompting_flags(parser)
    add = parser.add_argument_group("for lm-evaluation-harness").add_argument
    add("--tasks", metavar="TASK", nargs="+", action="extend", help="names such as arc_easy, or YAML files or folders")
    text = "how many solved examples come before each (default: as the task says)"
    add("--num-fewshot", "--num_fewshot", metavar="N", type=int, help=text)
    text = "a folder of your own tasks, to be named in --tasks; repeatable"
    add("--include-path", "--include_path", metavar="DIR", type=Path, action="append", help=text)
    add("--max-length", metavar="N", type=int, help="the most tokens that the model is shown (default: its own limit)")
    text = "allow tasks that run the code which the model writes, with no sandbox"
    add("--confirm-run-unsafe-code", "--confirm_run_unsafe_code", action="store_true", default=None, help=text)


def execute(arguments: Namespace) -> None:
    options = prompting_options(arguments) | {"base": arguments.base, "to": arguments.to}
    with redirect_stdout(sys.stderr):  # A metric's own prints must not end up among the results.
        evaluation = _on_tasks(arguments, options) if arguments.tasks else _on_rows(arguments, options)
    print(json.dumps(evaluation.outcome) if arguments.json else evaluation)


def _on_rows(arguments: Namespace, options: dict[str, Any]) -> Any:
    for name in (name for name in _FOR_TASKS if vars(arguments)[name] is not None):
        raise RecipeError(f"{flag_of(name)} is for the benchmarks that --tasks names. Leave it out, or name some.")

    from recipe_components.evaluation.api import evaluate

    adopt_library_loggers()
    return evaluate(arguments.run, arguments.data, _names(arguments.metric), worst=max(arguments.worst, 0), **options)


def _on_tasks(arguments: Namespace, options: dict[str, Any]) -> Any:
    for name in (name for name in ("data", "metric") if vars(arguments)[name]):
        raise RecipeError(f"{flag_of(name)} cannot be used with --tasks, which have their own. Run eval once for each.")
    # A task has its own values for these, so their defaults must not replace them.
    typed = {word.partition("=")[0] for word in arguments.words}
    untyped = [name for name in ("max_new_tokens", "temperature") if flag_of(name) not in typed]
    options = {name: value for name, value in options.items() if name not in untyped}

    from recipe_components.evaluation.harness import Benchmark, evaluate_tasks

    adopt_library_loggers()
    given = {name: value for name in _FOR_TASKS if (value := vars(arguments)[name]) is not None}
    return evaluate_tasks(arguments.run, Benchmark(_names(arguments.tasks), **given), **options)


def _names(words: list[str]) -> list[str]:
    return [name.strip() for word in words for name in word.split(",") if name.strip()]
