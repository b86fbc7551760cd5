"""An evaluation's outcome as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from recipe_engine.errors import printable
from recipe_engine.metric_names import is_lower_better

_SHARES = (
    "exact_match",
    "contains",
    "final_number",
    "json_valid",
    "json_fields",
    "tool_name",
    "tool_call",
    "multiple_choice",
    "accuracy",
)
_WIDTH = 300


def number(name: str, value: float | None, sign: str = "") -> str:
    if value is None:
        return "none"
    return format(value, f"{sign}.1%" if name in _SHARES else f"{sign},.0f" if 1e3 < abs(value) < 1e9 else f"{sign}.4g")


def with_interval(part: Mapping[str, Any], name: str, sign: str = "") -> str:
    low, high = part["intervals"][name]
    interval = "" if None in (low, high) else f" ({number(name, low, sign)} to {number(name, high, sign)})"
    return number(name, part["metrics"][name], sign) + interval


def verdict(difference: Mapping[str, Any], name: str) -> str:
    low, high = difference["intervals"][name]
    if difference["metrics"][name] is None:
        return "not compared"
    if None in (low, high) or low <= 0 <= high:
        return "may be noise"
    is_lower = difference.get("lower_is_better", {}).get(name, is_lower_better(name))  # A benchmark's task says so.
    return "better" if (high < 0) == is_lower else "worse"


def score_rows(outcome: Mapping[str, Any]) -> list[list[str]]:
    """Return a row for each metric: its name and value, and then any base's value, the difference and a verdict."""
    rows = [[name, with_interval(outcome, name)] for name in outcome["metrics"]]
    change = outcome.get("difference", {})
    for row in rows if change else ():
        row += [with_interval(outcome["base"], row[0]), with_interval(change, row[0], "+"), verdict(change, row[0])]
    return rows


def score_table(outcome: Mapping[str, Any]) -> str:
    rows = score_rows(outcome)
    rows.insert(0, ["", "model", "base", "difference", ""][: len(rows[0])])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    return "\n".join([*lines, footnote(outcome)])


def footnote(outcome: Mapping[str, Any]) -> str:
    size = f"{outcome['examples']:,} {'example' if outcome['examples'] == 1 else 'examples'}, with 95% intervals."
    if "cut_off" not in outcome:
        return size
    of_base = f", and {outcome['base']['cut_off']:,} of the base's" if "base" in outcome else ""
    return f"{size} {cut_off(outcome['cut_off'])}{of_base}."


def cut_off(count: int) -> str:
    return f"{count:,} {'reply was' if count == 1 else 'replies were'} cut off"


def worst_first(lines: Sequence[Mapping[str, Any]]) -> list[int]:
    """Order rows by their first metric, and then by the next."""

    def merits(place: int) -> list[float]:
        scores = lines[place]["scores"].items()
        return [float("inf") if own is None else -own if is_lower_better(name) else own for name, own in scores]

    return sorted(range(len(lines)), key=merits)


def worst_rows(lines: Sequence[Mapping[str, Any]], count: int) -> str:
    """Show the rows with the worst scores, less any that is right by every metric."""
    blocks = []
    for line in (lines[place] for place in worst_first(lines)[:count]):
        if all(name in (*_SHARES, "f1") and own == 1 for name, own in line["scores"].items()):
            break
        scores = ", ".join(f"{name} {number(name, own)}" for name, own in line["scores"].items())
        parts = {key: line[key] for key in ("prompt", "reference") if line[key]}
        parts |= {"reply": reply_in(line)} if line.keys() & {"completion", "choice"} else {}
        blocks.append(f"{line['place']}: {scores}{', cut off' if line.get('cut_off') else ''}")
        blocks += [f"  {label:<10} {_in_a_line(text)}" for label, text in parts.items()]
    return printable("\n".join(["The worst rows:", *blocks])) if blocks else ""


def reply_in(line: Mapping[str, Any]) -> str:
    return str(line.get("completion", line.get("choice", "")))


def _in_a_line(text: str) -> str:
    """Keep a long text's start and its end, where an answer tends to be."""
    line = " ".join(text.split())
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH // 2]} ... {line[-_WIDTH // 2 :]}"
