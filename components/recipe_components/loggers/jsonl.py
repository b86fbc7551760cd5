"""The run's logs, a line of JSON per step."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from recipe_components.loggers.lines import append_line, drop_lines_after
from recipe_engine import BaseRecipe, Callback, Sample
from recipe_engine.abilities import reward_of
from recipe_engine.files import sync
from recipe_engine.run_records import logs_in


class JSONL(Callback):
    """Write training.jsonl, validation.jsonl, validation_<name>.jsonl, evaluation_<name>.jsonl and samples.jsonl."""

    def __init__(self, output_dir: Path) -> None:
        self.folder = output_dir

    def on_start(self, run: BaseRecipe) -> None:
        for path in self._files():
            drop_lines_after(path, run.step)

    def before_save(self, run: BaseRecipe) -> None:
        for path in self._files():
            sync(path)

    def log(self, split: str, step: int, values: Mapping[str, Any]) -> None:
        append_line(self.folder / f"{split}.jsonl", step, values)

    def log_samples(self, step: int, samples: Sequence[Sample]) -> None:
        for sample in samples:
            prompt, text, path = sample
            result = {"path": path.relative_to(self.folder).as_posix()} if path else {"text": text}
            scored = {} if (reward := reward_of(sample)) is None else {"reward": reward}
            append_line(self.folder / "samples.jsonl", step, {"prompt": prompt, **result, **scored})

    def _files(self) -> list[Path]:
        return logs_in(self.folder, ("training", "validation*", "evaluation_*", "samples"))
