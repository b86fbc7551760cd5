"""Write one HTML page of the curves, samples and recipes of some runs, finished or not. It needs no network to view."""

from argparse import Namespace
from pathlib import Path

from recipe_engine.cli.arguments import Parser


def add_arguments(parser: Parser) -> None:
    parser.add_argument("runs", metavar="RUN", type=Path, nargs="+", help="a run's folder")
    parser.add_argument("--to", metavar="FILE", type=Path, default=Path("report.html"), help="default: report.html")


def execute(arguments: Namespace) -> None:
    from recipe_components.report.page import write_report

    write_report(arguments.runs, arguments.to)
    print(f"The report is in {arguments.to}")
