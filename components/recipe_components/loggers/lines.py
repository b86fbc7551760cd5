"""Files with a line of JSON for each step."""

import json
import math
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from recipe_engine import TrainingError
from recipe_engine.files import write_atomically


def append_line(path: Path, step: int, values: Mapping[str, Any]) -> None:
    line = {"step": step, "timestamp": datetime.now().astimezone().isoformat(timespec="milliseconds"), **values}
    try:
        with path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(_finite(line), default=str) + "\n")
    except OSError as error:
        raise TrainingError(f"{path} cannot be written: {error.strerror}. Checkpoints are untouched.") from error


def drop_lines_after(path: Path, step: int) -> None:
    """Steps after a checkpoint are taken again. A run that starts at step 0 keeps none."""
    lines = path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
    write_atomically(path, "".join(line for line in lines if step and _step_of(line) <= step))


def _finite(value: Any) -> Any:
    """JSON has no NaN, and many readers refuse a file that holds one."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _step_of(line: str) -> float:
    """Return a line's step, or infinity if a kill has torn the line."""
    try:
        return float(json.loads(line)["step"]) if line.endswith("\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
