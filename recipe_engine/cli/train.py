"""Train a model from a YAML recipe. A rerun with the same output_dir resumes.

  recipe-run recipes/llama_sft.yaml --swap.prefetch 1
  recipe-run recipes/llama_full.yaml --nproc-per-node 8

other commands:
  recipe-run check RECIPE [OVERRIDE ...]   report every error, without loading weights
  recipe-run plan RECIPE [OVERRIDE ...]    show the steps, memory, disk and time that it needs
  recipe-run data RECIPE [OVERRIDE ...]    show what the model is taught
  recipe-run sweep RECIPE [OVERRIDE ...]   train a grid, as in --optimizer.lr 1e-4,3e-4 --output_dir DIR
  recipe-run generate RUN [--prompt TEXT]  prompt the result, chat with it, or have it reply to a file of rows
  recipe-run eval RUN [--base]             score its replies, against the base model's
  recipe-run report RUN [RUN ...]          write one HTML page of curves
  recipe-run export RUN --to DIR [--merge] write any checkpoint for Hugging Face, llama.cpp or ComfyUI
  recipe-run doctor                        check this machine's GPU, and measure its speed
  recipe-run cache [prune]                 show what the caches hold, or free their space
  recipe-run list [NAME]                   show the bundled recipes and components, or one's options
  recipe-run new NAME                      copy a bundled recipe to start from
  recipe-run new --from FILE               translate a recipe of NeMo AutoModel's
"""

import logging
from argparse import Namespace

from recipe_engine.cli.arguments import Parser, recipe_from
from recipe_engine.cli.local_ranks import start_ranks
from recipe_engine.errors import RecipeError
from recipe_engine.job_variables import local_rank_count, rank_count


def add_arguments(parser: Parser) -> None:
    parser.add_recipe()


def execute(arguments: Namespace) -> None:
    wanted = arguments.nproc_per_node
    if wanted and wanted > 1 and rank_count() == 1:
        logging.disable(logging.WARNING)  # The first rank will give the same warnings.
        try:
            recipe_from(arguments, needs_inputs=True)
        finally:
            logging.disable(logging.NOTSET)
        return start_ranks(arguments.words, wanted)
    if wanted and wanted != local_rank_count():
        raise RecipeError(f"--nproc-per-node is {wanted}, but torchrun has started {local_rank_count()}. Leave it out.")
    recipe = recipe_from(arguments, True, rank_count())

    from recipe_engine.launch import launch

    launch(recipe)
