"""A whole sweep: check every run, train those that are not done, and compare them."""

import logging
import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from recipe_components.report.page import write_report
from recipe_components.sweeping import ranking
from recipe_components.sweeping.checking import Run, checked_runs, refuse_shared_remote, warnings_once
from recipe_components.sweeping.devices import workers_for
from recipe_components.sweeping.grid import Override
from recipe_components.sweeping.naming import REPORT, assign_folders, log_name
from recipe_components.sweeping.record import Line, read_record, write_record
from recipe_components.sweeping.resuming import look_at_folders, refuse_other_contents
from recipe_components.sweeping.running import Runner
from recipe_engine import RecipeError, TrainingError
from recipe_engine.errors import Signalled, printable, some, suggest
from recipe_engine.extras import first_missing, missing_extra
from recipe_engine.files import with_home
from recipe_engine.folder_lock import locked_folder
from recipe_engine.metric_names import is_lower_better
from recipe_engine.run_records import read_summary
from recipe_engine.streams import forgiving_streams

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    """What the command was asked for.

    Attributes:
        recipe: A file, or the name of a bundled recipe.
        grid: The overrides of each run.
        devices: All of one type, which the overrides name too. By default every GPU, or else one run at a time.
        rank_count: Of each run.
    """

    recipe: str
    grid: Sequence[Sequence[Override]]
    output_dir: Path
    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    devices: Sequence[str] | None = None
    rank_count: int = 1


def run_sweep(sweep: Sweep) -> None:
    """Train the grid, and print its table.

    Raises:
        RecipeError: Something was refused, and no run was started.
        TrainingError: Some runs have failed.
        Signalled: The runs under way have saved and stopped on a signal.
    """
    folder = with_home(sweep.output_dir).resolve()
    with ExitStack() as stack:
        stack.enter_context(forgiving_streams())
        warnings = stack.enter_context(warnings_once())
        with redirect_stdout(sys.stderr):  # A component's own prints must not end up among the results.
            runs = checked_runs(sweep.recipe, sweep.grid, sweep.rank_count, folder)
            recipes = [run.recipe for run in runs]
            if sweep.metric:
                ranking.check_metric(sweep.metric, recipes)
            workers = workers_for(sweep.devices, recipes[0], sweep.rank_count)
            stack.enter_context(locked_folder(replace(recipes[0], output_dir=folder)))
            lines = [run.line for run in runs]
            others = _take_folder(folder, runs)
            runner = Runner(folder, runs, lambda: write_record(folder, [*lines, *others]), warnings)
            runner.save()
            _announce(sweep, lines, len(workers))
            runner.run(workers)
        _show_results(sweep, folder, lines, sweep.metric or ranking.usual_metric(lines, recipes))
    if runner.stop_signal:
        log.info("The same command goes on from here.")
        raise Signalled(runner.stop_signal)
    if runner.broken_off:
        logs = some(str(sweep.output_dir / log_name(run.line.folder)) for run in runner.broken_off)
        count = f"{len(runner.broken_off)} of {len(runs)} runs"
        raise TrainingError(f"{count} did not finish. See {logs}. The same command tries them again.")
    given = list(dict.fromkeys(name for line in lines if line.is_done for name in line.metrics))
    if (metric := sweep.metric) and given and metric not in given:
        hint = suggest(metric, given, f"They give {', '.join(given)}.")
        raise RecipeError(f"--metric is {metric}, which no run has given.{hint} With another, no run is trained again.")


def _take_folder(folder: Path, runs: Sequence[Run]) -> list[Line]:
    """Give each run its folder and its status there. Return the lines of earlier runs that this grid leaves out."""
    others = assign_folders([run.line for run in runs], read_record(folder))
    refuse_other_contents(folder, runs)
    look_at_folders(folder, runs)
    refuse_shared_remote(runs)
    if others := [line for line in others if (folder / line.folder).exists()]:
        names = some(line.folder for line in others)
        log.info(f"These earlier runs are not in this grid. They are kept, and left out of the table: {names}.")
    return others


def _announce(sweep: Sweep, lines: Sequence[Line], worker_count: int) -> None:
    if len(lines) == 1:
        log.warning(
            "no override has a choice, so there is one run. Write choices with commas: --optimizer.lr 1e-4,3e-4"
        )
    if missing := first_missing(["plotly"]):
        log.warning(f"there will be no report, since that {missing_extra(missing, 'report')}")
    left = sum(not line.is_done for line in lines)
    plan = f"{left} to train, {min(worker_count, left)} at a time" if left else "all are done"
    output = f" Each one's output goes to {sweep.output_dir / log_name('<folder>')}." if left else ""
    log.info(f"{len(lines)} {'run' if len(lines) == 1 else 'runs'}: {plan}.{output}")


def _show_results(sweep: Sweep, folder: Path, lines: Sequence[Line], metric: str) -> None:
    is_lower = sweep.mode == "min" if sweep.mode else is_lower_better(metric)
    best_first = ranking.ranked(lines, metric, is_lower)
    summaries = {line.folder: read_summary(folder / line.folder) or {} for line in lines}
    ranking.warn_of_unlike_examples(best_first, metric, summaries)
    print(ranking.table(lines, best_first, metric, summaries), end="\n\n")
    if best_first:
        among = "" if len(best_first) == len(lines) else f" of the {len(best_first)} that have a place"
        best = sweep.output_dir / best_first[0].folder
        print(printable(f"The {'lowest' if is_lower else 'highest'} {metric}{among}: {best}"))
    in_order = dict.fromkeys(line.folder for line in (*best_first, *lines))
    begun = [folder / name for name in in_order if (folder / name / "summary.json").is_file()]
    if begun and not first_missing(["plotly"]):
        try:
            write_report(begun, folder / REPORT)
        except RecipeError as error:
            log.warning(f"there is no report. {str(error).removeprefix('--to: ')} Use `recipe-run report` for that.")
        else:
            print(printable(f"The report is in {sweep.output_dir / REPORT}"))
