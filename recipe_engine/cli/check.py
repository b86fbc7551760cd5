"""Report every error in a recipe at once. Loads no weights, uses no network and writes nothing."""

from argparse import Namespace

from recipe_engine.cli.arguments import Parser, recipe_from


def add_arguments(parser: Parser) -> None:
    parser.add_recipe()


def execute(arguments: Namespace) -> None:
    recipe = recipe_from(arguments, needs_inputs=False)
    layout = ", ".join(f"{axis} {size}" for axis, size in recipe.axis_sizes.items() if size > 1)
    print(f"{arguments.recipe}: no errors{layout and f' with {layout}'}.")
