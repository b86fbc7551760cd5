"""The files that go with a prompt."""

from pathlib import Path
from typing import Any

from recipe_components.data.examples import BadRow
from recipe_components.data.image_files import ImageFiles
from recipe_components.data.json_files import json_rows
from recipe_components.data.messages import Tools, read_tools
from recipe_components.data.text_files import read_lines
from recipe_engine import RecipeError

# Above this, Pillow refuses an image itself.
_MOST_PIXELS = 178_000_000


def read_image(path: Path) -> Any:
    if not path.is_file():
        raise BadRow(f"the image {path} does not exist. Check the path.")
    return ImageFiles(Path(), False, _MOST_PIXELS).read(path.absolute())


def read_tools_file(path: Path) -> Tools:
    """Read tools from a JSON list, from an object that holds one, or from a file with a tool on each line."""
    try:
        with path.open("rb") as file:
            found = list(json_rows(read_lines(file, str(path), None), str(path), _is_tool, None))
    except OSError as error:
        raise RecipeError(f"{path} cannot be read: {error.strerror}. Name a JSON file with the tools.") from error
    hint = 'Write each as {"name": ..., "description": ..., "parameters": {...}}.'
    for line, tool in found:
        if not _is_tool(tool):
            raise RecipeError(f"{path}:{line}: {tool if isinstance(tool, BadRow) else 'this is no tool.'} {hint}")
    if not found:
        raise RecipeError(f"{path} has no tools. {hint}")
    return read_tools([tool for _, tool in found])


def _is_tool(value: Any) -> bool:
    function = value.get("function", value) if isinstance(value, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)
