"""Prompt a run's result, an export or any model. Without --prompt, chat with it: each line of the input is a message.

A run's model is built as its recipe.yaml says, so trust that file as you would any recipe. A model that was swapped in
training is swapped here, and so is any other that does not fit. A classifier answers with its label.
"""

import math
from argparse import Namespace
from dataclasses import fields
from pathlib import Path

from recipe_components.commands.flags import add_base_flag, device
from recipe_engine import RecipeError
from recipe_engine.cli.arguments import Parser
from recipe_engine.cli.messages import adopt_library_loggers


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("run", metavar="MODEL", type=Path, help="a run's folder or checkpoint, a model's folder, or a name on the hub")
    add("--prompt", metavar="TEXT", help="a request, or text to continue if the model has no chat template")
    add("--row", metavar="JSON", help="in place of --prompt, a row like those of the run's data, less its reply")
    add("--system", metavar="TEXT", help="a system message (default: the one that all of the run's data had)")
    add("--tools", metavar="FILE", type=Path, help="JSON that describes the tools which the model may call")
    add("--image", metavar="FILE", type=Path, action="append", default=[], help="for the first message; repeatable")
    add("--plain", action="store_true", help="continue the text as it is, without the chat template")
    add("--base", action="store_true", help="also show the reply of the recipe's model, with no adapter")
    add("--max-new-tokens", metavar="N", type=int, default=256, help="where a reply is cut off (default: 256)")
    add("--temperature", metavar="T", type=float, default=0.0, help="default: 0, greedy decoding")
    add("--seed", metavar="N", type=int, help="makes the draws at a temperature repeatable")
    add("--step", metavar="N", help="a checkpoint's step, or `best` (default: the result, in model/)")
    add("--device", type=device, help="auto, cpu, mps, cuda or cuda:N (default: the recipe's, or auto)")
    add("--trust-remote-code", action="store_true", help="let a model that is no run bring code of its own")
    add_base_flag(parser)


def execute(arguments: Namespace) -> None:
    if arguments.max_new_tokens < 1:
        raise RecipeError(f"--max-new-tokens must be 1 or more, not {arguments.max_new_tokens}.")
    if not (arguments.temperature == 0 or 1e-4 <= arguments.temperature < math.inf):
        raise RecipeError(f"--temperature must be 0, or a number from 0.0001 up, not {arguments.temperature}.")
    if not 0 <= (arguments.seed or 0) < 2**63:
        raise RecipeError(f"--seed must be from 0 to {2**63 - 1}, not {arguments.seed}.")

    from recipe_components.generation.conversation import Request, generate

    adopt_library_loggers()
    generate(Request(**{field.name: vars(arguments)[field.name] for field in fields(Request)}))
