"""The `recipe-run` command. Heavy imports wait until a command runs, so that `--help` answers at once."""

import argparse
import os
import sys
from collections.abc import Sequence

from recipe_engine.bindings import from_components
from recipe_engine.cli import check, listing, new, train
from recipe_engine.cli.arguments import Parser, split_overrides
from recipe_engine.cli.local_ranks import RanksEnded
from recipe_engine.cli.messages import leave_failed_job, messages_on_stderr
from recipe_engine.errors import RecipeError, Signalled, TrainingError, printable, suggest

COMMANDS = {
    "check": check,
    **{
        name: from_components(f"commands.{name}")
        for name in ("plan", "data", "generate", "report", "export", "verify", "doctor")
    },
    "list": listing,
    "new": new,
}


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with messages_on_stderr():
            _dispatch(words)
    except (Signalled, RanksEnded) as ended:
        return ended.status
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader has seen enough, as with `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if failure := getattr(error, "first_failure", None):
            leave_failed_job(error, failure)
        if not isinstance(error, RecipeError | TrainingError):
            raise
        print(printable(str(error)), file=sys.stderr)
        return 2 if isinstance(error, RecipeError) else 1
    return 0


def _dispatch(words: list[str]) -> None:
    name = words.pop(0) if words[0] in (*COMMANDS, "train") else ""
    command = COMMANDS.get(name, train)
    parser = Parser(f"recipe-run {name}".strip(), command.__doc__ or "")
    command.add_arguments(parser)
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
