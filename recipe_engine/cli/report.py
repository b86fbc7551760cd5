"""Write one HTML page of the curves, samples and recipes of some runs, finished or not. It needs no network to view."""

import pkgutil
from argparse import Namespace
from pathlib import Path

from recipe_engine.cli.arguments import Parser

# Named as text, as the slots' default targets are, because the engine imports no component.
_WRITER = "recipe_components.report.page:write_report"


def add_arguments(parser: Parser) -> None:
    parser.add_argument("runs", metavar="RUN", type=Path, nargs="+", help="a run's folder")
    parser.add_argument("--to", metavar="FILE", type=Path, default=Path("report.html"), help="default: report.html")


def execute(arguments: Namespace) -> None:
    pkgutil.resolve_name(_WRITER)(arguments.runs, arguments.to)
    print(f"The report is in {arguments.to}")
