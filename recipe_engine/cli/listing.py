"""Show the bundled recipes, and the keys of a recipe with their default components."""

from argparse import Namespace

from recipe_engine.bundled import bundled_recipes
from recipe_engine.cli.arguments import Parser


def add_arguments(parser: Parser) -> None:
    """It takes none."""


def execute(arguments: Namespace) -> None:
    from recipe_engine.config.slots import SCALARS, known_slots

    print("Recipes (run one with `recipe-run NAME`, or copy it with `recipe-run new NAME`)")
    for name, path in bundled_recipes().items():
        headline = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"  {name:<26}{headline}")
    print("\nComponents (each key of a recipe, and the _target_ that it has unless you name another)")
    for key, slot in known_slots().items():
        print(f"  {key:<26}{slot.target:<50}{slot.purpose}")
    print(f"\nSettings\n  {', '.join(SCALARS)}")
