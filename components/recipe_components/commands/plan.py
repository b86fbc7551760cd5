"""Show the steps, tokens, memory, disk and time that a recipe needs, and overrides that fit if it does not.

It reads the model's config and tokenizer and fills the data cache, but fetches no weights. The time rests on the
rates that `recipe-run doctor` has measured.
"""

import json
import sys
from argparse import ArgumentTypeError, Namespace
from contextlib import redirect_stdout
from typing import Any

from recipe_engine.cli.arguments import Parser, recipe_from


def add_arguments(parser: Parser) -> None:
    parser.add_recipe()
    parser.add_argument("--memory", type=_size, metavar="SIZE", help="a rank's, such as 8GiB (default: what is free)")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with sizes in bytes")


def execute(arguments: Namespace) -> None:
    from recipe_components.planning.summary import as_text, plan

    def changed(overrides: dict[str, Any]) -> Any:
        further = [(key, json.dumps(value)) for key, value in overrides.items()]
        return recipe_from(Namespace(**vars(arguments) | {"overrides": arguments.overrides + further}), True)

    with redirect_stdout(sys.stderr):  # A component's own prints must not end up among the results.
        found = plan(changed({}), changed, arguments.memory)
    print(json.dumps(found) if arguments.json else as_text(found))


def _size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        size = TypeAdapter(ByteSize).validate_python(text)
    except ValidationError:
        size = ByteSize(0)
    if size < 2**20:
        raise ArgumentTypeError(f"must be a size with its unit, such as 8GiB, not {text}")
    return int(size)
