"""What the trackers have in common: what they are told, and which of their runs a resumed run continues."""

import json
import logging
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import yaml
from torch.utils._pytree import tree_map_only

from recipe_components.loggers.client_process import CallFailed, ClientProcess
from recipe_components.loggers.outbox import Outbox
from recipe_components.loggers.provenance import facts_of
from recipe_components.tracking.client import Handle, Row, Start, Status
from recipe_engine import BaseRecipe, Callback, OptionError, Recipe, Sample
from recipe_engine.abilities import reward_of
from recipe_engine.config.secrets import without_secrets
from recipe_engine.config.writer import to_yaml
from recipe_engine.declarations import CheckpointerInfo
from recipe_engine.errors import first_line
from recipe_engine.extras import first_missing, missing_extra
from recipe_engine.files import write_atomically
from recipe_engine.metric_names import EVALUATION

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 120.0
_CLOSE_SECONDS, _HURRIED_CLOSE_SECONDS = 30.0, 3.0
_MOST_VALUES_WAITING = 2_000_000
# The options of a client that the tracker displays, and that are not needed to reach it.
_SHOWN = ("name", "run_name", "group", "tags")
_handles_lock = threading.Lock()


class Tracker(Callback):
    """A logger whose library works in another process, so that it can neither stall training nor change it.

    Args:
        destination: The options that say where the tracker's run is. If they change, a new one begins.
        options: For the client.
    """

    extra: ClassVar[str]
    modules: ClassVar[tuple[str, ...]]
    client: ClassVar[str]
    # What to do if it cannot start, and if the run ends before all has arrived.
    remedy: ClassVar[str]
    consolation: ClassVar[str] = "The run's own logs are whole."

    def __init__(
        self,
        recipe: Recipe,
        output_dir: Path,
        every: int,
        destination: Sequence[object],
        options: Mapping[str, Any],
        environment: Mapping[str, str],
    ) -> None:
        self.secrets, self.every = recipe.secrets, every
        self.handles_file = output_dir / "trackers.json"
        self.key = self._hidden(" ".join([self.extra, *(str(part) for part in destination if part)]))
        self.handle: Handle | None = None
        self.announced = ""
        self.restored: dict[str, Any] = {}
        self.skipped: Row | None = None
        self.is_behind = False
        self.statistics: dict[int, dict[str, float]] = {}
        options = {name: self._hidden_in(item) if name in _SHOWN else item for name, item in options.items()}
        self.process = ClientProcess(f"recipe_components.tracking.{self.client}", options, environment, self._warn)
        self.outbox = Outbox(self.process, self._connect, self._warn)

    def on_start(self, run: BaseRecipe) -> None:
        # A run that starts from another's checkpoint gets its state, but is not that run.
        self.identity = [self.key, CheckpointerInfo(run.checkpointer).run_id]
        restored = self.restored.get("handle") if self.restored.get("identity") == self.identity else None
        self.handle = self._handles().get(self.key) or restored
        # Settings that have worked are not waited for: a job that is requeued in an outage must go on.
        if is_new := self.handle is None:
            self._connect_or_refuse()
        text = to_yaml(run.recipe)
        # A shell may have put one of the environment's secrets into any value.
        shown = self._hidden_in((text, yaml.safe_load(text), facts_of(run)))
        self.outbox.open(is_new, Start(run.step, run.step > 0 or not is_new, *shown))

    def _connect_or_refuse(self) -> None:
        try:
            self._connect()
        except BaseException as error:
            self.process.end()
            if not isinstance(error, CallFailed):
                raise
            raise OptionError("", f"cannot start: {self._brief(str(error))}. {self.remedy}") from None

    def _connect(self) -> None:
        handle = self.process.call("connect", self.handle, seconds=_CONNECT_SECONDS)
        self.handle = handle = handle | {"place": self._hidden(handle["place"])}
        if handle["place"] != self.announced:
            self.announced = handle["place"]
            log.info(f"{type(self).__name__} tracks the run at {self.announced}")
        # At once, since the run may be killed before its first checkpoint.
        with _handles_lock, suppress(OSError):
            write_atomically(self.handles_file, json.dumps(self._handles() | {self.key: handle}, indent=2) + "\n")

    def _handles(self) -> dict[str, Handle]:
        try:
            return dict(json.loads(self.handles_file.read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError):
            return {}

    def log(self, split: str, step: int, values: Mapping[str, Any]) -> None:
        numbers = {_name(split, name): float(item) for name, item in values.items() if isinstance(item, int | float)}
        row = Row(step, time.time(), numbers)
        if split == "training":
            numbers |= (statistics := self.statistics.pop(step, {}))
            self.skipped = row if step % self.every and not statistics else None
        if row is not self.skipped:
            self.outbox.post("metrics", [row])

    def log_statistics(self, step: int, values: Mapping[str, float]) -> None:
        """They wait for their step's row, by whose loss a client tells whether it has had that step before."""
        if self.outbox.count_waiting_values() + len(values) <= _MOST_VALUES_WAITING:
            self.statistics.setdefault(step, {}).update(values)
        elif not self.is_behind:
            self.is_behind = True
            self._warn(f"has fallen behind, and gets no statistics while it is. {self.consolation}")

    def log_samples(self, step: int, samples: Sequence[Sample]) -> None:
        # Plain tuples, or the other process would import torch to read them.
        plain = [(own.prompt, _with_reward(own), own.path) for own in samples]
        self.outbox.post("samples", step, self._hidden_in(plain))

    def on_close(self, run: BaseRecipe) -> None:
        if self.skipped:
            self.outbox.post("metrics", [self.skipped])
        if self.statistics:  # Of steps that a failure has kept from being logged.
            self.outbox.post("metrics", [Row(step, time.time(), own) for step, own in self.statistics.items()])
        status, reason = _outcome(run)
        self.outbox.post("end", status, self._hidden(reason))
        if not self.outbox.close(
            _HURRIED_CLOSE_SECONDS if isinstance(run.error, KeyboardInterrupt) else _CLOSE_SECONDS
        ):
            self._warn(f"has not got the end of the run. {self.consolation}")
        if self.outbox.lost_rows:
            self._warn(f"has refused {self.outbox.lost_rows:,} rows of metrics. {self.consolation}")

    def state_dict(self) -> dict[str, Any]:
        """Keep the tracker's run, for a resume from a remote copy, which has only checkpoints and logs."""
        return {"identity": self.identity, "handle": self.handle}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restored = state

    def _warn(self, message: str) -> None:
        log.warning(f"{type(self).__name__}: {self._brief(message)}")

    def _brief(self, message: str) -> str:
        """Shorten a library's long error to its start, which says what was tried, and its end, which says why."""
        text = " ".join(self._hidden(message).split())
        return text if len(text) < 400 else f"{text[:150]} ... {text[-220:]}"

    def _hidden(self, text: str) -> str:
        return without_secrets(text, self.secrets)

    def _hidden_in(self, value: Any) -> Any:
        return tree_map_only(str, self._hidden, value)

    @classmethod
    def check_options(cls, options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        if missing := first_missing(cls.modules):
            yield OptionError("", missing_extra(missing, cls.extra))


def default_name(output_dir: Path) -> str:
    """The folder's, with the recipe's before it where the folder is named only by its time."""
    is_timed = re.fullmatch(r"\d{4}-\d\d-\d\d_[\d_-]+", output_dir.name)
    return f"{output_dir.parent.name}/{output_dir.name}" if is_timed else output_dir.name


def _name(split: str, name: str) -> str:
    if split == "training":
        return name
    if split.startswith(EVALUATION):
        return f"{split.removeprefix(EVALUATION)}/{name}"
    own = name if name.startswith("val_") else f"val_{name}"
    return own if split == "validation" else f"{split}/{own}"


def _outcome(run: BaseRecipe) -> tuple[Status, str]:
    if isinstance(run.error, KeyboardInterrupt):
        return "stopped", "interrupted"
    if run.error is not None:
        return "failed", f"{type(run.error).__name__}: {first_line(run.error)}"
    if run.step < run.step_scheduler.total_steps:
        return "stopped", str(run.step_scheduler.stop_reason)
    return "finished", f"all {run.step} steps are done"


def _with_reward(sample: Sample) -> str | None:
    return sample.text if (reward := reward_of(sample)) is None else f"{sample.text}\n\nreward: {reward:.4g}"
