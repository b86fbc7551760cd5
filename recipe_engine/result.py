"""What `run` returns."""

from collections.abc import Mapping, Sequence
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

    def generate(self, prompts: Any, **options: Any) -> Any:
        """Return the reply to a text, a reply for each of several, or each of some rows with its "completion".

        Args:
            prompts: A text, or a sequence of texts or of rows. A `Path` names a file of rows.
            options: The flags of `recipe-run generate --data`, such as `max_new_tokens=64` or `step="best"`.
        """
        return self._call("generate", prompts, **options)

    def evaluate(self, data: Any = None, metrics: Sequence[Any] = (), base: bool = False, **options: Any) -> Any:
        """Score the model as `recipe-run eval` does. What is returned prints as a table, and has `metrics` and `rows`.

        Args:
            data: A file, or a sequence of rows. By default, the run's validation data.
            metrics: Names and functions. By default, those that suit the rows.
            base: Also score the model that it was trained from, and give the difference.
            options: The other flags of `recipe-run eval`.
        """
        return self._call("evaluate", data, metrics, base, **options)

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
