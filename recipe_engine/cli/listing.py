"""Show the bundled recipes and components, or the options of one component.

recipe-run list swap
recipe-run list Muon
recipe-run list my_parts.py:MyCallback
"""

from argparse import Namespace

from recipe_engine.cli.arguments import Parser
from recipe_engine.errors import RecipeError


def add_arguments(parser: Parser) -> None:
    parser.add_argument("name", metavar="NAME", nargs="?", help="a key, a component, any _target_, or a bundled recipe")
    parser.add_argument("--markdown", action="store_true", help="print the whole reference")
    parser.add_argument("--schema", action="store_true", help="print the JSON Schema of recipes, for editors")


def execute(arguments: Namespace) -> None:
    if sum(map(bool, (arguments.name, arguments.markdown, arguments.schema))) > 1:
        raise RecipeError("recipe-run list: give only one of NAME, --markdown and --schema.")

    from recipe_engine.reference import pages, schema

    if arguments.schema:
        print(schema.schema_text())
    elif arguments.markdown:
        print("\n".join(pages.markdown()))
    else:
        print("\n".join(pages.details(arguments.name) if arguments.name else pages.overview()))
