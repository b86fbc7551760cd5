"""The run's logs, a line of JSON per step."""

import json
import math
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from recipe_engine.errors import TrainingError
from recipe_engine.files import sync, write_atomically
from recipe_engine.protocols import Callback
from recipe_engine.recipe import BaseRecipe


class JSONL(Callback):
    """Write training.jsonl, validation.jsonl and validation_<name>.jsonl in the run's folder."""

    def __init__(self, output_dir: Path) -> None:
        self.folder = output_dir

    def on_start(self, run: BaseRecipe) -> None:
        """Steps after the checkpoint are about to be taken again, so their lines go."""
        for path in self._files():
            lines = path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True)
            write_atomically(path, "".join(line for line in lines if run.step and _step_of(line) <= run.step))

    def before_save(self, run: BaseRecipe) -> None:
        for path in self._files():
            sync(path)

    def log(self, split: str, step: int, values: Mapping[str, Any]) -> None:
        # JSON has no NaN, and many readers refuse a file that holds one.
        finite = {
            key: None if isinstance(item, float) and not math.isfinite(item) else item for key, item in values.items()
        }
        line = {"step": step, "timestamp": datetime.now().astimezone().isoformat(timespec="milliseconds"), **finite}
        path = self.folder / f"{split}.jsonl"
        try:
            with path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line, default=str) + "\n")
        except OSError as error:
            raise TrainingError(f"{path} cannot be written: {error.strerror}. Checkpoints are untouched.") from error

    def _files(self) -> list[Path]:
        return [*self.folder.glob("training.jsonl"), *self.folder.glob("validation*.jsonl")]


def _step_of(line: str) -> float:
    """Infinite for a line that a kill has torn."""
    try:
        return float(json.loads(line)["step"]) if line.endswith("\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
