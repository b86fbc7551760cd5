"""The replies that a run's evaluators have kept, with the first and the last side by side."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from recipe_components.report.reading import Run
from recipe_components.report.scores import footnote, number, reply_in, score_rows, worst_first

MOST_ROWS = 50
_LONGEST_TEXT = 4000


class Section(NamedTuple):
    """One evaluator of one run. Each of `rows` has a prompt and a reference, and a reply with its scores by step."""

    run: int
    name: str
    about: str
    scores: list[list[str]]
    steps: list[int]
    rows: list[dict[str, Any]]


def replies_file(run_folder: Path, name: str, step: int) -> Path:
    return run_folder / "evaluations" / name / f"step_{step:06d}.jsonl"


def replies_files(run_folder: Path, name: str) -> dict[int, Path]:
    found = (
        re.fullmatch(r"step_(\d{6,})\.jsonl", own.name) for own in replies_file(run_folder, name, 0).parent.glob("*")
    )
    return {int(own[1]): replies_file(run_folder, name, int(own[1])) for own in found if own}


def evaluation_sections(runs: Sequence[Run]) -> Iterator[Section]:
    for place, run in enumerate(runs):
        outcomes = run.summary.get("evaluations")
        for name, outcome in outcomes.items() if isinstance(outcomes, dict) else ():
            with suppress(AttributeError, KeyError, TypeError, ValueError):  # The folder may be somebody else's.
                steps = [int(outcome[key]) for key in ("base_step", "step") if key in outcome]
                rows = _rows([_lines(run.folder, name, step) for step in steps])
                table = [[own[0], *own[2:3], own[1], *own[3:]] for own in score_rows(outcome)]
                yield Section(place, name, footnote(outcome), table, steps, rows)


def _lines(folder: Path, name: str, step: int) -> list[dict[str, Any]]:
    # A report is passed around, so a run must not be able to put just any file of this machine into it.
    if (path := replies_file(folder, name, step).resolve()).is_relative_to(folder):
        with suppress(OSError, ValueError):
            return [json.loads(line) for line in path.read_bytes().splitlines()]
    return []


def _rows(by_step: Sequence[Sequence[dict[str, Any]]]) -> list[dict[str, Any]]:
    last = by_step[-1]
    return [
        {key: _shortened(last[place][key]) for key in ("place", "prompt", "reference")}
        | {"replies": [_reply(lines[place]) if len(lines) == len(last) else ("", "not kept") for lines in by_step]}
        for place in worst_first(last)[:MOST_ROWS]
    ]


def _reply(line: dict[str, Any]) -> tuple[str, str]:
    scores = [f"{name} {number(name, value)}" for name, value in line["scores"].items()]
    return _shortened(reply_in(line)), ", ".join([*scores, *(["cut off"] if line.get("cut_off") else [])])


def _shortened(text: Any) -> str:
    return text if len(text := str(text)) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]} ..."
