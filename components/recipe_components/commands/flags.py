"""Flags that several commands have."""

import re

from recipe_engine import RecipeError
from recipe_engine.cli.arguments import Parser


def add_base_flag(parser: Parser) -> None:
    text = "go on with the base model as it is now, though the run was trained on another"
    parser.add_argument("--accept-changed-base", action="store_true", help=text)


def add_verifying_flags(parser: Parser, usual_memory: str) -> None:
    text = "where to verify: auto, cpu, mps, cuda or cuda:N (default: cpu if the run's was, else auto)"
    parser.add_argument("--device", type=device, help=text)
    text = f"the most memory for verifying, such as 8GiB. A larger model is swapped (default: {usual_memory})"
    parser.add_argument("--memory", metavar="SIZE", type=_size, help=text)


def device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", text):
        raise RecipeError(f"--device must be auto, cpu, mps, cuda or cuda:N, not {text}.")
    return text


def _size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    try:
        return max(int(TypeAdapter(ByteSize).validate_python(text)), 1)
    except ValidationError:
        raise RecipeError(f"--memory must be a size such as 8GiB, not {text}.") from None
