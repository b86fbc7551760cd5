"""Flags that several commands have."""

import logging
import re
from argparse import Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from recipe_components.prompting_options import Options
from recipe_engine import RecipeError
from recipe_engine.cli.arguments import Parser

log = logging.getLogger(__name__)


def add_base_flag(parser: Parser) -> None:
    text = "go on with the base model as it is now, though the run was trained on another"
    parser.add_argument("--accept-changed-base", action="store_true", help=text)


def add_prompting_flags(parser: Parser) -> None:
    """Add the model, and a flag for each of `Options`."""
    add = parser.add_argument
    add("run", metavar="MODEL", type=Path, help="a run's folder or checkpoint, a model's folder, or a name on the hub")
    add("--system", metavar="TEXT", help="a system message (default: the one that all of the run's data had)")
    add("--tools", metavar="FILE", type=Path, help="JSON that describes the tools which the model may call")
    add("--plain", action="store_true", help="continue the text as it is, without the chat template")
    add("--max-new-tokens", metavar="N", type=int, default=256, help="where a reply is cut off (default: 256)")
    add("--stop", metavar="TEXT", action="append", default=[], help="a text at which a reply ends; repeatable")
    add("--temperature", metavar="T", type=float, default=0.0, help="default: 0, greedy decoding")
    add("--seed", metavar="N", type=int, help="makes a picture, or the draws at a temperature, repeatable")
    add("--batch-size", metavar="N", type=int, help="the most rows that go through the model together (default: 64)")
    add("--max-rows", metavar="N", type=int, help="use only the first rows of the data")
    text = "for data with names of its own, such as question=title answer=body (default: the run's)"
    add("--columns", metavar="KNOWN=OWN", type=_column, nargs="+", action="extend", help=text)
    add("--encoding", metavar="NAME", help="the code page of data that is not UTF-8, UTF-16 or UTF-32")
    add("--field", metavar="NAME", help="for data with several lists or sheets, the one to read")
    add("--step", metavar="N", help="a checkpoint's step, or `best` (default: the result, in model/)")
    add("--device", type=device, help="auto, cpu, mps, cuda or cuda:N (default: the recipe's, or auto)")
    add("--trust-remote-code", action="store_true", help="let a model that is no run bring code of its own")
    add_base_flag(parser)


def prompting_options(arguments: Namespace) -> dict[str, Any]:
    """Return the values of those flags, once they are checked."""
    given = {field.name: vars(arguments)[field.name] for field in fields(Options)}
    for text in (text for text in arguments.stop if "\\n" in text):
        log.warning(f"--stop has a backslash and an n in {text}. For a new line, most shells take $'\\n'.")
    given["columns"] = dict(arguments.columns) if arguments.columns else None
    return vars(Options(**given))


def add_verifying_flags(parser: Parser, usual_memory: str) -> None:
    text = "where to verify: auto, cpu, mps, cuda or cuda:N (default: cpu if the run's was, else auto)"
    parser.add_argument("--device", type=device, help=text)
    text = f"the most memory for verifying, such as 8GiB. A larger model is swapped (default: {usual_memory})"
    parser.add_argument("--memory", metavar="SIZE", type=_size, help=text)


def device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", text):
        raise RecipeError(f"--device must be auto, cpu, mps, cuda or cuda:N, not {text}.")
    return text


def _column(text: str) -> tuple[str, str]:
    known, _, own = text.partition("=")
    if not (known and own):
        raise RecipeError(f"--columns takes a known field and its name in the data, as in question=title, not {text}.")
    return known, own


def _size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return max(int(TypeAdapter(ByteSize).validate_python(text)), 1)
    except ValidationError:
        raise RecipeError(f"--memory must be a size such as 8GiB, not {text}.") from None
