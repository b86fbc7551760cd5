"""Score a run's result, a step of it, an export or any model on a task, and show the worst rows.

A row's last reply is the reference, and the rest is the prompt. Each score comes with its 95% interval.

metrics: exact_match, contains, final_number, json_valid, json_fields, tool_name, tool_call, multiple_choice,
perplexity, chrf and rouge_l; for a classifier, accuracy and f1; and your own, as file.py:function.
"""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from recipe_components.commands.flags import add_prompting_flags, prompting_options
from recipe_engine.cli.arguments import Parser
from recipe_engine.cli.messages import adopt_library_loggers


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--data", metavar="FILE", type=Path, help="the rows (default: the run's validation data)")
    add("--metric", metavar="NAME", nargs="+", action="extend", default=[], help="default: those that suit the rows")
    add("--base", action="store_true", help="also score the model that it was trained from, and give the difference")
    add("--to", metavar="FILE", type=Path, help="keep each row with its reply and scores, a line of JSON each")
    add("--json", action="store_true", help="print the scores as JSON")
    add("--worst", metavar="N", type=int, default=3, help="how many of the worst rows to show (default: 3)")
    add_prompting_flags(parser)


def execute(arguments: Namespace) -> None:
    options = prompting_options(arguments) | {"base": arguments.base, "to": arguments.to}
    metrics = [name for given in arguments.metric for name in given.split(",") if name]

    from recipe_components.evaluation.api import evaluate

    adopt_library_loggers()
    with redirect_stdout(sys.stderr):  # A metric's own prints must not end up among the results.
        evaluation = evaluate(arguments.run, arguments.data, metrics, worst=max(arguments.worst, 0), **options)
    print(json.dumps(evaluation.outcome) if arguments.json else evaluation)
