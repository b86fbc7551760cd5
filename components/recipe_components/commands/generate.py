"""Prompt a run's result, an export or any model. Without --prompt, chat with it: each line of the input is a message.
With --data, it replies to each row of a file, many at a time.

A run's model is built as its recipe.yaml says, so trust that file as you would any recipe. A model that was swapped in
training is swapped here, and so is any other that does not fit. A classifier answers with its label, and a
diffusion run draws a picture or a video.
"""

import math
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from recipe_components.commands.flags import add_prompting_flags, prompting_options
from recipe_components.prompting_options import flag_of
from recipe_components.traits import DENOISER
from recipe_engine import RecipeError
from recipe_engine.cli.arguments import Parser
from recipe_engine.cli.messages import adopt_library_loggers

_SIZES = ("width", "height", "frames", "num_inference_steps")
_FOR_DRAWING = (*_SIZES, "guidance_scale", "negative_prompt")
_FOR_DATA = ("to", "batch_size", "max_rows", "columns", "encoding", "field")
_FOR_WRITING = ("row", "system", "tools", "plain", "temperature", "stop", *_FOR_DATA[1:])


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("--prompt", metavar="TEXT", help="a request, or text to continue if the model has no chat template")
    add("--row", metavar="JSON", help="in place of --prompt, a row like those of the run's data, less its reply")
    add("--data", metavar="FILE", type=Path, help="in place of --prompt, a file of such rows, or with a prompt a line")
    text = "for --data, the rows with their replies; a rerun goes on with it. Or a new .png or .mp4 for a diffusion run"
    add("--to", metavar="FILE", type=Path, help=text)
    pictures = "for the first message; repeatable. Or the picture that a diffusion model edits or animates"
    add("--image", metavar="FILE", type=Path, action="append", default=[], help=pictures)
    add("--base", action="store_true", help="also show the reply of the recipe's model, with no adapter")
    add_prompting_flags(parser)
    add = parser.add_argument_group("for a diffusion run (default: as its samples were drawn)").add_argument
    for flag in ("--width", "--height", "--frames", "--num-inference-steps"):
        add(flag, metavar="N", type=int)
    add("--guidance-scale", metavar="X", type=float)
    add("--negative-prompt", metavar="TEXT")


def execute(arguments: Namespace) -> None:
    given, options = vars(arguments), prompting_options(arguments)
    for name in (name for name in _SIZES if given[name] is not None and given[name] < 1):
        raise RecipeError(f"{flag_of(name)} must be 1 or more, not {given[name]}.")
    if not 0 <= (arguments.guidance_scale or 0) < math.inf:
        raise RecipeError(f"--guidance-scale must be 0 or more, not {arguments.guidance_scale}.")
    if arguments.data:
        return _reply_to_rows(arguments, options)

    from recipe_components.generation.choosing import Choice, run_named
    from recipe_components.generation.conversation import Request, generate

    def taken(kind: Any) -> Any:
        return kind(**{field.name: given[field.name] for field in fields(kind)})

    adopt_library_loggers()
    if not ((run := run_named(taken(Choice))) and run.recipe.provides(DENOISER)):
        for name in (name for name in _FOR_DRAWING if given[name] is not None):
            raise RecipeError(f"{flag_of(name)} is for a diffusion run, and {arguments.run} is none. Leave it out.")
        for name in (name for name in _FOR_DATA if given[name]):
            raise RecipeError(f"{flag_of(name)} is for the replies to a file of rows. Name one with --data.")
        return generate(taken(Request), run)
    for name in (name for name in _FOR_WRITING if given[name]):
        raise RecipeError(f"{flag_of(name)} is for a model that writes, and this one draws. Leave it out.")

    from recipe_components.generation.drawing import Drawing, draw

    draw(taken(Drawing), run)


def _reply_to_rows(arguments: Namespace, options: dict[str, Any]) -> None:
    if arguments.base:
        raise RecipeError("--base is for a single prompt. For the base's replies to rows, use eval --base --to FILE.")
    for name in ("prompt", "row", "image", *_FOR_DRAWING):
        if vars(arguments)[name] not in (None, []):
            raise RecipeError(f"{flag_of(name)} has no place beside --data, whose rows are the prompts. Leave it out.")
    if not arguments.to:
        raise RecipeError("--data needs a file for the replies. Add --to replies.jsonl.")

    from recipe_components.evaluation.api import generate

    adopt_library_loggers()
    count = len(generate(arguments.run, arguments.data, arguments.to, **options))
    print(f"The {count:,} replies are in {arguments.to}")
