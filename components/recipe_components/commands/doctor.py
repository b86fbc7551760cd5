"""Check this machine's device against its CPU, and measure its speed. The exit status is 1 if a check fails.

It downloads nothing. Its output can be pasted into a bug report, and `plan` uses its rates
to estimate a run's time.
"""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from functools import partial

from recipe_components.commands.flags import device
from recipe_engine import TrainingError
from recipe_engine.cli.arguments import Parser
from recipe_engine.cli.messages import adopt_library_loggers
from recipe_engine.errors import some


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--device", type=device, default="auto", help="auto, cpu, mps, cuda or cuda:N (default: auto)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def execute(arguments: Namespace) -> None:
    from recipe_components.doctor import examine

    adopt_library_loggers()
    # Each line is shown at once, so that a crash in a driver leaves those before it.
    show = partial(print, file=sys.stderr if arguments.json else sys.stdout, flush=True)
    with redirect_stdout(sys.stderr):
        found = examine(arguments.device, show)
    if arguments.json:
        print(json.dumps(found))
    if failed := [check["name"] for check in found["checks"] if not check["ok"]]:
        problem = f"{len(failed)} of {len(found['checks'])} checks failed: {some(failed)}."
        raise TrainingError(f"{problem} Paste the output into a bug report.")
    show(f"\nAll {len(found['checks'])} checks passed.")
