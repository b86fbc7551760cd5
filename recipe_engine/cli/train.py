"""Train a model from a YAML recipe. A rerun with the same output_dir resumes.

  recipe-run recipes/llama_sft.yaml --swap.prefetch 1

other commands:
  recipe-run check RECIPE [OVERRIDE ...]   report every error, without loading weights
  recipe-run data RECIPE [OVERRIDE ...]    show what the model is taught
  recipe-run export RUN --to DIR [--merge] write any checkpoint as a stock Hugging Face folder
  recipe-run list                          show the bundled recipes and components
  recipe-run new NAME                      copy a bundled recipe to start from
"""

from argparse import Namespace

from recipe_engine.cli.arguments import Parser, recipe_from


def add_arguments(parser: Parser) -> None:
    parser.add_recipe()


def execute(arguments: Namespace) -> None:
    recipe = recipe_from(arguments, needs_inputs=True)

    from recipe_engine.launch import launch

    launch(recipe)
