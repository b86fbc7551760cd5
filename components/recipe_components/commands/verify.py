"""Check that an exported folder behaves as the run's model does. The exit status is 0 if it does, and 1 if not.

It is loaded with the stock library, and compared on some of the run's own examples. The run's model is built as its
recipe.yaml says, so trust that file as you would any recipe.
"""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from recipe_components.commands.flags import add_base_flag, add_verifying_flags
from recipe_engine import TrainingError
from recipe_engine.cli.arguments import Parser
from recipe_engine.cli.messages import adopt_library_loggers
from recipe_engine.errors import printable

if TYPE_CHECKING:
    from recipe_components.verification.findings import Findings


def add_arguments(parser: Parser) -> None:
    parser.add_argument("run", metavar="RUN", type=Path, help="a run's folder, or one of its checkpoints")
    parser.add_argument("folder", metavar="DIR", type=Path, help="an export, the run's model/, or a GGUF file")
    parser.add_argument("--step", metavar="N", help="a step's number, or `best` (default: the one that DIR is from)")
    add_verifying_flags(parser, "the run's swap.memory, or all that is free")
    add_base_flag(parser)


def execute(arguments: Namespace) -> None:
    adopt_library_loggers()
    verify_aloud(arguments, arguments.run, arguments.folder, arguments.step, is_frugal=False)


def verify_aloud(arguments: Namespace, run: Path, folder: Path, step: str | None, is_frugal: bool) -> None:
    from recipe_components.verification import verify
    from recipe_components.verification.findings import Findings

    findings = Findings(lambda finding: print(printable(str(finding)), flush=True))
    options = {name: vars(arguments)[name] for name in ("device", "memory", "accept_changed_base")}
    verify(run, folder, findings, step=step, is_frugal=is_frugal, **options)
    print(verdict_on(folder, findings))


def verdict_on(folder: str | Path, findings: "Findings") -> str:
    """Say that the folder is sound, or raise why not."""
    if findings.failures:
        causes = "".join(f"\n  {failure.subject}: {failure.text}" for failure in findings.failures)
        raise TrainingError(f"{folder} does not behave as the run's model.{causes}")
    verdicts = {finding.verdict for finding in findings.all}
    but = ", but see the warnings" if "warning" in verdicts else ", as far as was checked" * ("left out" in verdicts)
    return f"{folder} behaves as the run's model{but}."
