"""The runs' samples, by prompt, with their files embedded."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from recipe_components.report.reading import Run, lines_of

MOST_STEPS = 6
_LARGEST_FILE = 16 * 2**20
_TYPES = {".png": "image/png", ".jpg": "image/jpeg", ".jpeg": "image/jpeg", ".mp4": "video/mp4"}


class Card(NamedTuple):
    """`kind` is text, image, video or missing. The content of an image or a video is a data URL."""

    step: int
    kind: str
    content: str
    reward: float | None = None


def samples_by_prompt(runs: Sequence[Run]) -> dict[str, dict[int, list[Card]]]:
    """Group the samples by prompt, and within that by the run's number."""
    found: dict[str, dict[int, list[Card]]] = defaultdict(lambda: defaultdict(list))
    for number, run in enumerate(runs):
        lines = list(lines_of(run.folder / "samples.jsonl"))
        shown = _spread(sorted({line["step"] for line in lines}))
        for line in lines:
            if line["step"] in shown:
                reward = own if isinstance(own := line.get("reward"), int | float) else None
                found[str(line.get("prompt", ""))][number].append(
                    Card(line["step"], *_content(line, run.folder), reward)
                )
    return found


def _spread(steps: Sequence[int]) -> set[int]:
    """The first, the last, and some evenly between."""
    if len(steps) <= MOST_STEPS:
        return set(steps)
    return {steps[round(index * (len(steps) - 1) / (MOST_STEPS - 1))] for index in range(MOST_STEPS)}


def _content(line: dict[str, Any], folder: Path) -> tuple[str, str]:
    if not (name := line.get("path")):
        return "text", str(line.get("text") or "")
    try:
        # A report is passed around, so a log must not be able to put just any file of this machine into it.
        path = (folder / str(name)).resolve()
        if not path.is_relative_to(folder):
            return "missing", f"{name} is outside the run's folder."
        if not (kind := _TYPES.get(path.suffix.lower())) or not path.is_file():
            return "missing", f"There is no picture or video at {name}."
        if path.stat().st_size > _LARGEST_FILE:
            return "missing", f"{name} is too large to embed."
        return kind.partition("/")[0], f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"
    except (OSError, ValueError, RuntimeError):
        return "missing", f"{name} cannot be read."
