"""Progress for a person: a bar on a terminal or in a notebook, plain lines in a pipe."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta
from time import monotonic
from typing import Any

from recipe_components.loggers.reports import closing_report, evaluation_line, opening_report, resume_command
from recipe_components.progress import Bar, can_draw, progress_bar
from recipe_components.report.reading import lines_of
from recipe_engine import BaseRecipe, Callback, Sample
from recipe_engine.abilities import reward_of
from recipe_engine.errors import printable
from recipe_engine.metric_names import EVALUATION, REWARD
from recipe_engine.run_records import logs_in

_MOST_SAMPLES = 3


class Console(Callback):
    """Show a summary before the first step, progress on stderr, and at the end what to run next."""

    def __init__(self, total_steps: int) -> None:
        self.total_steps = total_steps
        self.bar: Bar | None = None
        self.drawing = ExitStack()
        self.validation: dict[str, list[float]] = {}

    def on_start(self, run: BaseRecipe) -> None:
        _say(opening_report(run))
        self.first_step, self.started = run.step, monotonic()
        for path in logs_in(run.output_dir, ["validation*"]) if run.step else ():  # The run began before this process.
            earlier = (line for line in lines_of(path) if line["step"] <= run.step and line.get("val_loss") is not None)
            self.validation[path.stem] = [line["val_loss"] for line in earlier]
        if can_draw():
            self.bar = self.drawing.enter_context(progress_bar("", self.total_steps, run.step, stays=True))
            self.bar.update(run.step, "starting")

    def before_step(self, run: BaseRecipe) -> None:
        if run.step == self.first_step + 1:  # The first validation says nothing about the time left.
            self.started = monotonic()

    def log(self, split: str, step: int, values: Mapping[str, Any]) -> None:
        if split.startswith(EVALUATION):
            return _say(f"step {step}: {evaluation_line(split.removeprefix(EVALUATION), values)}")
        if split != "training":
            self.validation.setdefault(split, []).append(values["val_loss"])
            scores = "".join(
                f", {name} {values[f'val_{name}']:.3f}" for name in ("accuracy", "f1") if f"val_{name}" in values
            )
            loss = f"{values['val_loss']:.5f} over {values['num_label_tokens']:,} targets"
            _say(f"step {step}: {split} loss {loss}{scores}")
            return
        if "loss" not in values:
            return
        left = timedelta(
            seconds=round((monotonic() - self.started) / (step - self.first_step) * (self.total_steps - step))
        )
        status = f"loss {values['loss']:.4f}  {values['tps']:,.0f} tok/s  {values['mem']:.2f} GiB  {left} left"
        if (reward := values.get(REWARD)) is not None:
            status = f"reward {reward:.3f}  {status}"
        if self.bar:
            self.bar.update(step, status)
        else:
            _say(f"step {step}/{self.total_steps}  {status}")

    def log_samples(self, step: int, samples: Sequence[Sample]) -> None:
        replies = [sample for sample in samples if sample.text is not None]
        for sample in replies[:_MOST_SAMPLES]:
            scored = "" if (reward := reward_of(sample)) is None else f" (reward {reward:.3g})"
            _say(f"step {step}: {_in_a_line(sample.prompt, 60)} -> {_in_a_line(sample.text or '', 160)}{scored}")
        if len(replies) > _MOST_SAMPLES:
            _say(f"step {step}: {len(replies) - _MOST_SAMPLES} more samples are not shown here.")

    def on_close(self, run: BaseRecipe) -> None:
        self.drawing.close()
        if run.error is None:
            is_partial = self.first_step and "loggers.jsonl" in run.recipe.turned_off
            print(closing_report(run, {} if is_partial else self.validation), flush=True)
        elif any(run.output_dir.glob("checkpoints/step_*")):
            _say(f"To go on from the last checkpoint: {resume_command(run)}")


def _in_a_line(text: str, width: int) -> str:
    """A model may write anything, and a terminal would obey its control characters."""
    line = "".join(letter if letter.isprintable() else "?" for letter in " ".join(text.split()))
    return line if len(line) <= width else f"{line[: width - 3]}..."


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
