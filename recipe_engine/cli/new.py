"""Copy a bundled recipe to start from, or write out in full what another recipe means here.

recipe.schema.json is put beside it, unless it is there, so that an editor completes its keys and options.
"""

import shlex
from argparse import Namespace
from pathlib import Path

from recipe_engine.bundled import bundled_recipes, bundled_root, recipe_name
from recipe_engine.cli.arguments import Parser
from recipe_engine.errors import RecipeError, suggest

# A copy lies beside the recipe, because a path into the installation would be true on this machine only.
_SCHEMA = "recipe.schema.json"


def add_arguments(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="a recipe that `recipe-run list` shows")
    parser.add_argument(
        "--from", dest="source", type=Path, metavar="FILE", help="a recipe to translate, such as NeMo's"
    )
    parser.add_argument("--to", type=Path, default=Path(), metavar="PATH", help="the file or folder (default: here)")


def execute(arguments: Namespace) -> None:
    if bool(arguments.name) == bool(arguments.source):
        raise RecipeError("recipe-run new: give a NAME from `recipe-run list`, or --from FILE, and not both.")
    name, content = _translation(arguments.source) if arguments.source else _bundled(arguments.name)
    copy = arguments.to / name if arguments.to.is_dir() else arguments.to
    if copy.exists():
        raise RecipeError(f"{copy} already exists, and is left as it is. Name another file with --to.")
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(f"# yaml-language-server: $schema={_SCHEMA}\n".encode() + content)
        if not (schema := copy.with_name(_SCHEMA)).exists():
            schema.write_bytes((bundled_root() / "docs" / _SCHEMA).read_bytes())
    except OSError as error:
        raise RecipeError(f"{error.filename or copy}: {error.strerror}. Name another place with --to.") from error
    print(f"Wrote {copy}. Edit it, then train with: recipe-run {shlex.quote(str(copy))}")


def _bundled(typed: str) -> tuple[str, bytes]:
    from recipe_engine.config.toy_validation import holding_out

    recipes, name = bundled_recipes(), recipe_name(typed)
    if name not in recipes:
        hint = suggest(name, recipes, "`recipe-run list` shows them.")
        raise RecipeError(f"{typed} is not a bundled recipe.{hint}")
    text = recipes[name].read_text(encoding="utf-8")
    return recipes[name].name, (text if name.startswith("smoke/") else holding_out(text)).encode()


def _translation(source: Path) -> tuple[str, bytes]:
    from recipe_engine.config.loading import load_recipe
    from recipe_engine.config.writer import to_yaml

    return f"{source.stem}_translated.yaml", to_yaml(load_recipe(source), briefly=True).encode()
