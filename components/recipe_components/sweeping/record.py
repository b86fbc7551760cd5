"""sweep.jsonl: a line for each run of a sweep, which also remembers the folder that belongs to each recipe."""

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from recipe_engine import RecipeError
from recipe_engine.files import write_atomically

RECORD = "sweep.jsonl"
Status = Literal["waiting", "running", "finished", "stopped_early", "stopped", "failed"]


@dataclass
class Line:
    """What a sweep knows of one run. It holds no secret.

    Attributes:
        overrides: The run's choices, by key.
        folder: The name of its folder, within the sweep's.
        fixed: The overrides that all runs of its grid have.
        recipe_hash: Stands for its whole recipe, however that was spelled, so that a wider grid finds the run again.
    """

    overrides: dict[str, Any]
    folder: str
    status: Status = "waiting"
    reason: str | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    fixed: dict[str, Any] = field(default_factory=dict)
    recipe_hash: str = ""

    @property
    def is_done(self) -> bool:
        """Whether the run has come to the end that its recipe gives it."""
        return self.status in ("finished", "stopped_early")


def read_record(folder: Path) -> list[Line]:
    path, lines, reader = folder / RECORD, [], TypeAdapter(Line)
    texts = path.read_bytes().splitlines() if path.exists() else []
    for number, text in ((number, text) for number, text in enumerate(texts, 1) if text.strip()):
        try:
            line = reader.validate_python(json.loads(text))
        except ValueError:
            line = None
        if line is None or not re.fullmatch(r"\w[\w.+-]*", line.folder):
            remedy = "If it was edited, delete it, and it is written again. If it is yours, give another --output_dir."
            raise RecipeError(f"{path}:{number}: this is not a line as a sweep writes it. {remedy}")
        lines.append(line)
    return lines


def write_record(folder: Path, lines: Iterable[Line]) -> None:
    write_atomically(folder / RECORD, "".join(json.dumps(asdict(line)) + "\n" for line in lines))


def as_text(value: Any) -> str:
    """Write an override's value on one line, for a person."""
    is_plain = isinstance(value, str) and value.isprintable() and value.strip() == value != ""
    return value if is_plain else json.dumps(value, ensure_ascii=False)
