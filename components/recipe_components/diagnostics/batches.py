"""Keeps the batches of chosen steps."""

import operator
from pathlib import Path
from typing import Any

from recipe_components.checkpoint.encoding import Encoded, read_state
from recipe_components.diagnostics.base import WITHOUT_NUMBERS, Diagnostic, needs_steps
from recipe_components.loggers.lines import append_line
from recipe_engine import BaseRecipe, Filler


class SaveBatches(Diagnostic):
    """Each rank's micro-batches, as JSON and safetensors. They are written before the step, in case it fails."""

    name = "batches"
    check_options = staticmethod(needs_steps)
    void_options = WITHOUT_NUMBERS

    def begin(self, run: BaseRecipe) -> None:
        append_line(self.path, run.step, {"file": f"{self._write(run).name}.json"})
        self.written = list(run.batches)

    def inspect_gradients(self, run: BaseRecipe) -> None:
        if any(map(operator.is_not, self.written, run.batches)):  # `rollouts` has put its samples in their place.
            self._write(run)

    def _write(self, run: BaseRecipe) -> Path:
        stem = self.folder / f"batches_step_{run.step:06d}{self.suffix}"
        Encoded({"batches": [batch for batch in run.batches if not isinstance(batch, Filler)]}).write(stem)
        return stem


def read_batches(path: str | Path) -> list[Any]:
    """The micro-batches that `SaveBatches` wrote to this .json file and the one beside it."""
    return read_state(Path(path).with_suffix(""))["batches"]
