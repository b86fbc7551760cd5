"""What the methods of a run's `Result` do."""

import gc
import logging
from collections import deque
from pathlib import Path
from typing import Any

from recipe_components import verification
from recipe_components.checkpoint import export_checkpoint
from recipe_components.checkpoint.stored_run import StoredRun
from recipe_components.commands.verify import verdict_on
from recipe_components.data.row_lines import is_table
from recipe_components.evaluation import api
from recipe_components.report.reading import lines_of
from recipe_components.verification.comparing import NotVerifiable
from recipe_components.verification.findings import Findings
from recipe_engine.files import with_home
from recipe_engine.metric_names import headline_metrics
from recipe_engine.run_records import logs_in

log = logging.getLogger(__name__)


def metrics_in_logs(folder: Path) -> dict[str, float | None]:
    """Read the results of a run whose summary lacks them, as those of release 0.1.0 do."""
    last_lines = ((path.stem, line) for path in logs_in(folder) for line in deque(lines_of(path), maxlen=1))
    return {name: value for split, line in last_lines for name, value in headline_metrics(split, line).items()}


def generate(run: StoredRun, prompts: Any, **options: Any) -> Any:
    if isinstance(prompts, str):
        return generate(run, [prompts], **options)[0]
    given = prompts if isinstance(prompts, Path) or is_table(prompts) else list(prompts)
    rows = api.generate(run, given, **options)
    are_texts = isinstance(given, list) and all(isinstance(own, str) for own in given)
    return [row["completion"] for row in rows] if are_texts else rows


evaluate = api.evaluate


def export(run: StoredRun, to: str | Path, verify: bool = True, **options: Any) -> Path:
    checkpoint = export_checkpoint(run, to, **options)
    if verify:
        gc.collect()
        findings = Findings(lambda found: log.warning(found) if found.verdict == "warning" else None)
        try:
            verification.verify(run, to, findings, step=checkpoint.name, is_frugal=True)
            log.info(verdict_on(to, findings))
        except NotVerifiable:
            log.info(f"{to} is not verified, since only a transformers model that the recipe names can be.")
    return with_home(to).resolve()
