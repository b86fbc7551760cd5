"""Copy a bundled recipe to start from."""

import shlex
from argparse import Namespace
from pathlib import Path

from recipe_engine.bundled import bundled_recipes, recipe_name
from recipe_engine.cli.arguments import Parser
from recipe_engine.errors import RecipeError, suggest


def add_arguments(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME", help="a recipe that `recipe-run list` shows")
    parser.add_argument("--to", type=Path, default=Path(), metavar="PATH", help="the file or folder (default: here)")


def execute(arguments: Namespace) -> None:
    recipes, name = bundled_recipes(), recipe_name(arguments.name)
    if name not in recipes:
        hint = suggest(name, recipes, "`recipe-run list` shows them.")
        raise RecipeError(f"{arguments.name} is not a bundled recipe.{hint}")
    source = recipes[name]
    copy = arguments.to / source.name if arguments.to.is_dir() else arguments.to
    if copy.exists():
        raise RecipeError(f"{copy} already exists, and is left as it is. Name another file with --to.")
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(source.read_bytes())
    except OSError as error:
        raise RecipeError(f"{copy} cannot be written: {error.strerror}. Name another file with --to.") from error
    print(f"Wrote {copy}. Edit it, then train with: recipe-run {shlex.quote(str(copy))}")
