"""Finds the command that was typed, runs it, and turns its outcome into a message and an exit status."""

import argparse
import sys
import traceback
from contextlib import suppress

from recipe_engine.bindings import from_components
from recipe_engine.cli import check, listing, new, train
from recipe_engine.cli.arguments import Parser, split_overrides
from recipe_engine.cli.interrupts import Interrupts
from recipe_engine.cli.local_ranks import RanksEnded
from recipe_engine.cli.messages import for_terminal, leave_failed_job, messages_on_stderr
from recipe_engine.errors import RecipeError, Signalled, TrainingError, file_problem, suggest
from recipe_engine.streams import silence

COMMANDS = {
    "check": check,
    **{
        name: from_components(f"commands.{name}")
        for name in ("plan", "data", "sweep", "generate", "eval", "report", "export", "verify", "doctor", "cache")
    },
    "list": listing,
    "new": new,
}


def run_command(words: list[str], interrupts: Interrupts) -> int:
    shows_traceback = "--traceback" in words
    try:
        with messages_on_stderr():
            _dispatch(words)
    except (Signalled, RanksEnded) as ended:
        return ended.status
    except BrokenPipeError:  # The reader has seen enough, as with `| head`.
        silence(sys.stdout)
        return 141
    except Exception as error:
        if interrupts.has_come:
            raise
        if failure := getattr(error, "first_failure", None):
            leave_failed_job(error, failure, shows_traceback)
        problem = vars(error).get("message_for_user") or file_problem(error)
        if not (problem or isinstance(error, RecipeError | TrainingError)):
            raise
        with suppress(OSError):
            if shows_traceback:
                print(for_terminal("".join(traceback.format_exception(error))), file=sys.stderr)
            print(for_terminal(problem or str(error)), file=sys.stderr)
        return 1 if isinstance(error, TrainingError) else 2
    return 0


def _dispatch(words: list[str]) -> None:
    if words[0] == "--traceback" and len(words) > 1:
        words = [*words[1:], words[0]]
    name = words.pop(0) if words[0] in (*COMMANDS, "train") else ""
    command = COMMANDS.get(name, train)
    parser = Parser(f"recipe-run {name}".strip(), command.__doc__ or "")
    command.add_arguments(parser)
    parser.add_argument("--traceback", action="store_true", help="show where in the code an error arose")
    if not name and len(words) > 1 and words[0].isalpha() and words[1].endswith((".yaml", ".yml")):
        hint = suggest(words[0], COMMANDS, f"The commands are {', '.join(COMMANDS)}.")
        raise RecipeError(f"{words[0]} is not a command.{hint}")
    typed = list(words)
    overrides: list[tuple[str, str | None]] = []
    if parser.takes_overrides:
        words, overrides = split_overrides(words, parser.flags)
    known, stray = parser.parse_known_args(words, argparse.Namespace(overrides=overrides, words=typed))
    if stray and not parser.takes_overrides:
        parser.error(f"unexpected {' '.join(stray)}")
    known.stray = stray
    command.execute(known)
