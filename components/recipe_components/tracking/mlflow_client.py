"""Calls MLflow."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, RunTag

from recipe_components.tracking.client import Client, Handle, Row, Start, Status
from recipe_engine.config.dotted import dotted
from recipe_engine.files import with_home

_SQLITE = "sqlite:///"
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LONGEST_KEY, _LONGEST_VALUE = 250, 6000


class MLflowClient(Client):
    def __init__(self, tracking_uri: str, experiment_name: str, run_name: str, tags: Mapping[str, str]) -> None:
        super().__init__()
        self.uri = tracking_uri
        self.experiment_name, self.run_name = experiment_name, run_name
        self.tags = {_key(name): value for name, value in tags.items()}
        self.earlier: set[tuple[str, int, float]] = set()

    def connect(self, handle: Handle | None) -> Handle:
        if not self.uri.startswith(_SQLITE):
            return self._open(self.uri, "", handle)
        name, mark, query = self.uri.removeprefix(_SQLITE).partition("?")
        # A relative path would mean another store to a run that is resumed from another folder.
        is_known = handle and Path(handle["database"]).is_file()
        database = with_home(handle["database"] if handle and is_known else name).resolve()
        database.parent.mkdir(parents=True, exist_ok=True)
        # Runs that start together would all try to make its tables.
        with FileLock(database.with_name(f".{database.name}.lock")):
            database.open("ab").close()  # MLflow would try for minutes to open what cannot be opened.
            return self._open(f"{_SQLITE}{database}{mark}{query}", str(database), handle)

    def _open(self, uri: str, database: str, handle: Handle | None) -> Handle:
        self.library = MlflowClient(uri)
        run = self._find(handle["id"]) if handle else None
        if run is None:
            run = self.library.create_run(self._experiment(database), run_name=self.run_name)
        self.id, self.params, self.metric_names = run.info.run_id, run.data.params, list(run.data.metrics)
        server = re.sub(r"(?<=://)[^/]*@", "", uri)
        page = f"{server.rstrip('/')}/#/experiments/{run.info.experiment_id}/runs/{self.id}"
        return {"id": self.id, "database": database, "place": page if server.startswith("http") else server}

    def _find(self, run_id: str) -> Any:
        try:
            if (run := self.library.get_run(run_id)).info.lifecycle_stage == "active":
                return run
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        self.warnings.append(f"its run {run_id} is no longer there, so a new one begins.")
        return None

    def _experiment(self, database: str) -> str:
        if not self.library.get_experiment_by_name(self.experiment_name):
            artifacts = str(Path(database).with_name("mlartifacts")) if database else None
            try:
                return self.library.create_experiment(self.experiment_name, artifacts)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # Another run has just made it.
                    raise
        return self.library.get_experiment_by_name(self.experiment_name).experiment_id

    def start(self, start: Start) -> None:
        self.library.update_run(self.id, "RUNNING", self.run_name)
        settings = {_key(name): text[:_LONGEST_VALUE] for name, text in dotted(start.settings).items()}
        # MLflow refuses to change a parameter.
        now = dict.fromkeys(self.params, "null") | settings
        changed = {_key(f"changed.{name}"): now[name] for name, value in self.params.items() if now[name] != value}
        tags = start.facts | changed | self.tags | {"status": "running", "reason": ""}
        for name in self.library.get_run(self.id).data.tags.keys() - tags.keys():
            if name.startswith("changed."):
                self.library.delete_tag(self.id, name)
        self.library.log_batch(
            self.id,
            params=[Param(name, value) for name, value in settings.items() if name not in self.params],
            tags=[RunTag(name, value) for name, value in tags.items()],
        )
        self.earlier = {
            (name, metric.step, metric.value)
            for name in self.metric_names
            if name == "loss" or name.endswith("val_loss")
            for metric in self.library.get_metric_history(self.id, name)
            if metric.step >= start.step
        }
        self.library.log_text(self.id, start.recipe, "recipe.yaml")

    def metrics(self, rows: Sequence[Row]) -> None:
        # No point can be removed, so a step that is taken again is left out if its loss is as it was.
        metrics = [
            Metric(_key(name), value, int(1000 * row.time), row.step)
            for row in rows
            if self.earlier.isdisjoint((_key(name), row.step, value) for name, value in row.values.items())
            for name, value in row.values.items()
        ]
        self.library.log_batch(self.id, metrics)

    def samples(self, step: int, samples: Sequence[tuple[str, str | None, Path | None]]) -> None:
        folder = f"samples/step_{step:06d}"
        for number, (prompt, text, path) in enumerate(samples, 1):
            if path:
                self.library.log_artifact(self.id, str(path), folder)
            name = path.stem if path else number
            self.library.log_text(self.id, prompt if path else f"{prompt}\n\n{text}", f"{folder}/{name}.txt")

    def end(self, status: Status, reason: str) -> None:
        self.library.log_batch(self.id, tags=[RunTag("status", status), RunTag("reason", reason[:_LONGEST_VALUE])])
        self.library.set_terminated(self.id, _STATUSES[status])


def _key(name: str) -> str:
    """Make a name into a key that MLflow accepts, since a single bad key loses its whole batch."""
    parts = re.sub(r"[^\w./ -]", "_", name).split("/")
    key = "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
    if len(key) <= _LONGEST_KEY:
        return key
    return f"{key[: _LONGEST_KEY - 9]}_{hashlib.sha256(name.encode()).hexdigest()[:8]}"
