"""Reads back what the trackers were given, runs an MLflow server, and has callbacks that make trouble for them."""

import json
import os
import struct
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import torch
from PIL import Image

from recipe_components.diffusion.media import write_media
from recipe_components.loggers.samples import publish
from recipe_engine import Callback, Sample
from tests.helpers import free_port

NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false"}
ODD_NAMES = ["odd/f1@5 (a)[0]", "odd/../up", "odd/" + "x" * 300 + "1", "odd/" + "x" * 300 + "2"]


class Chatty(Callback):
    """Logs awkward figures and every kind of sample, and gives its password away when it fails."""

    def __init__(self, password: str, fail_at: int | None = None):
        self.password, self.fail_at = password, fail_at

    def after_step(self, run):
        if run.step == self.fail_at:
            raise PermissionError(f"{self.password} and {os.environ['OWN_API_KEY']} were refused")
        run.metrics.record(dict.fromkeys(ODD_NAMES, run.step) | {"odd/list": [1], "odd/nan": float("nan")})
        if run.step == 2:
            Image.new("RGB", (8, 6), "red").save(picture := run.output_dir / "red.png")
            video = write_media(torch.zeros(3, 3, 16, 16), run.output_dir / "grey", 8)
            said = Sample("Say it", f"<b>{self.password}</b>")
            publish(run, 2, [said, Sample("a red box", path=picture), Sample("a grey film", path=video)])


class Script(Callback):
    """Calls `acts[step](run)` before that step."""

    acts: ClassVar = {}

    def before_step(self, run):
        self.acts.get(run.step, id)(run)


class Hang(Callback):
    def before_step(self, run):
        if run.step == 3:
            Path("hanging").touch()
            time.sleep(120)


class FailsToClose(Callback):
    def on_close(self, run):
        raise OSError("no room")


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class MLflowServer:
    """The application that `mlflow server` serves, in a single process."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        settings = {
            "_MLFLOW_SERVER_FILE_STORE": f"sqlite:///{self.folder}/server.db",
            "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
            "_MLFLOW_SERVER_ARTIFACT_DESTINATION": str(self.folder / "served"),
            "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        address = ["--host", "127.0.0.1", "--port", str(self.port), "--log-level", "error"]
        command = [sys.executable, "-m", "uvicorn", "mlflow.server.fastapi_app:app", *address]
        self.process = subprocess.Popen(command, env=os.environ | NO_TELEMETRY | settings, cwd=self.folder)
        wait_for(self._is_up)

    def _is_up(self):
        assert self.process.poll() is None
        with suppress(OSError):
            return self.get("experiments/get?experiment_id=0")

    def get(self, path):
        with urllib.request.urlopen(f"{self.url}/api/2.0/mlflow/{path}", timeout=60) as answer:
            return json.load(answer)

    def kill(self):
        self.process.kill()
        self.process.wait()


def wandb_runs(folder):
    """Each start's file, oldest first."""
    return [_wandb_run(path) for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"))]


def _wandb_run(path):
    from wandb.proto.wandb_internal_pb2 import Record

    records = [Record.FromString(data) for data in _leveldb_records(path.read_bytes())]

    def all_of(kind):
        return [getattr(record, kind) for record in records if record.HasField(kind)]

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    return SimpleNamespace(
        run=all_of("run")[0],
        history=[values(row.item) for row in all_of("history")],
        config=values(item for record in all_of("config") for item in record.update),
        summary=values(item for record in all_of("summary") for item in record.update),
        alerts=[(alert.title, alert.level) for alert in all_of("alert")],
        axes={metric.glob_name: metric.step_metric for metric in all_of("metric")},
        exit_codes=[record.exit_code for record in all_of("exit")],
        kinds={record.WhichOneof("record_type") for record in records},
        files=path.parent / "files",
    )


def _leveldb_records(data):
    """After a header of 7 bytes come blocks of 32 KiB, over which a record is cut into pieces."""
    position, pieces = 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # Whole, or the last piece.
            yield pieces
            pieces = b""


def tensorboard_events(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), {"scalars": 0, "images": 0, "tensors": 0}).Reload()


def tensorboard_texts(events, tag):
    return [event.tensor_proto.string_val[0].decode() for event in events.Tensors(tag)]
