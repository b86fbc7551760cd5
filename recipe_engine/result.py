"""What `run` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from recipe_engine.bindings import from_components
from recipe_engine.in_program import in_program


@dataclass(frozen=True)
class Result:
    """A run that has finished or stopped. It holds no weights: each method loads them from the run's folder.

    Attributes:
        summary: The contents of its summary.json.
        objects: The program's objects that its recipe.yaml cannot name, by recipe path.
    """

    output_dir: Path
    summary: dict[str, Any]
    objects: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def metrics(self) -> dict[str, float | None]:
        """The latest value of each result, such as `loss`, `val_loss` and `task/exact_match`."""
        if "metrics" in self.summary:
            return dict(self.summary["metrics"])
        return from_components("commands.from_python:metrics_in_logs")(self.output_dir)

    def export(self, to: str | Path, **options: Any) -> Path:
        """Write the model and verify it, as `recipe-run export` does, and return the folder.

        Args:
            to: A new or empty folder.
            options: Those of `export_checkpoint`, such as `merge=True` or `format="gguf"`, and `verify=False`.

        Raises:
            TrainingError: What was written does not behave as the run's model.
        """
        return self._call("export", to, **options)

    def _call(self, name: str, *arguments: Any, **options: Any) -> Any:
        with in_program():
            accepts = options.pop("accept_changed_base", False)
            stored = from_components("checkpoint.stored_run:StoredRun")(self.output_dir, accepts, self.objects)
            return from_components(f"commands.from_python:{name}")(stored, *arguments, **options)

    def __repr__(self) -> str:
        progress = f"{self.summary.get('status')} at step {self.summary.get('step')}"
        return f"Result(output_dir={str(self.output_dir)!r}, {progress}, metrics={self.metrics})"
