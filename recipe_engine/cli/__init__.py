"""The `recipe-run` command. Imports wait until Ctrl-C is taken care of, and heavy ones until a command runs."""

import gc
import sys
from collections.abc import Sequence

from recipe_engine.cli.interrupts import Interrupts


def main(arguments: Sequence[str] | None = None) -> int:
    with Interrupts(is_whole_process=arguments is None) as interrupts:
        if arguments is None:
            # The libraries make a million lasting objects. To search all for garbage as they come takes seconds.
            gc.set_threshold(*gc.get_threshold()[:2], 200)
        from recipe_engine.cli.commands import run_command

        return run_command(list(sys.argv[1:] if arguments is None else arguments) or ["--help"], interrupts)
    return 130


def __getattr__(name: str) -> object:
    if name != "COMMANDS":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from recipe_engine.cli.commands import COMMANDS

    return COMMANDS
