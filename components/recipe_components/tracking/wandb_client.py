"""Calls Weights & Biases."""

import os
import socket
import uuid
from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

import wandb

from recipe_components.tracking.client import Client, Handle, Row, Start, Status

_SECONDS_BETWEEN_PROBES = 30
# The run gets what the logger hands over, and nothing that wandb would gather by itself.
_SETTINGS = {
    "console": "off",
    "disable_git": True,
    "disable_job_creation": True,
    "sagemaker_disable": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
    "init_timeout": 30,
}


class WandBClient(Client):
    def __init__(self, folder: Path, **options: Any) -> None:
        super().__init__()
        self.folder, self.options = folder, options
        self.run: Any = None
        self.probed, self.is_reachable = monotonic(), True

    def connect(self, handle: Handle | None) -> Handle:
        if self.run is None:
            wandb.setup(wandb.Settings(**_SETTINGS))
            self.run = wandb.init(
                id=handle["id"] if handle else uuid.uuid4().hex[:12],
                resume="allow",
                dir=self.folder,
                mode=self._mode(),
                allow_val_change=True,
                **self.options,
            )
            # On its own axis, wandb drops a step lower than its last, and a second log at one step.
            self.run.define_metric("step")
            self.run.define_metric("*", step_metric="step")
        return {"id": self.run.id, "place": self.run.url or str(Path(self.run.dir).parent)}

    def _mode(self) -> Any:
        """The logger hands its `mode` over as WANDB_MODE."""
        if (mode := wandb.setup().settings.mode) != "online" or wandb.login(prompt=False, verify=False):
            return mode
        if os.environ.get("WANDB_MODE"):
            raise PermissionError("nobody is logged in. Run `wandb login`, or set WANDB_API_KEY")
        self.warnings.append("nobody is logged in, so it is offline. Run `wandb login`, or set its mode to offline.")
        return "offline"

    def start(self, start: Start) -> None:
        self.run.config.update(start.settings | {"run": start.facts}, allow_val_change=True)
        self.run.summary.update({"status": "running", "reason": None})
        title = "Resumed" if start.is_resumed else "Started"
        self.run.alert(title, f"{self.options['name']} trains from step {start.step + 1}.", "INFO", wait_duration=0)

    def metrics(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self.run.log(row.values | {"step": row.step})
        if not self.run.offline and not self.run.disabled and monotonic() - self.probed > _SECONDS_BETWEEN_PROBES:
            self._probe()

    def _probe(self) -> None:
        """wandb keeps what it cannot send and tries again by itself, but no call of ours would tell."""
        server = urlsplit(self.run.settings.base_url)
        if server.scheme in getproxies():
            return
        try:
            socket.create_connection((server.hostname, server.port or server.scheme), timeout=5).close()
            self.is_reachable = True
        except OSError as error:
            if self.is_reachable:
                self.warnings.append(
                    f"{server.hostname} does not answer: {error}. Training goes on, and wandb retries."
                )
            self.is_reachable = False
        self.probed = monotonic()

    def samples(self, step: int, samples: Sequence[tuple[str, str | None, Path | None]]) -> None:
        replies = [[step, prompt, text] for prompt, text, path in samples if not path]
        files = [(prompt, path) for prompt, _, path in samples if path]
        images = [wandb.Image(str(path), caption=prompt) for prompt, path in files if path.suffix != ".mp4"]
        videos = [wandb.Video(str(path), prompt, format="mp4") for prompt, path in files if path.suffix == ".mp4"]
        table = wandb.Table(["step", "prompt", "text"], replies) if replies else None
        media = {"samples/text": table, "samples/images": images or None, "samples/videos": videos or None}
        self.run.log({name: item for name, item in media.items() if item is not None} | {"step": step})

    def end(self, status: Status, reason: str) -> None:
        self.run.summary.update({"status": status, "reason": reason})
        if status == "failed":
            self.run.alert("Failed", f"{self.options['name']}: {reason}"[:4000], "ERROR", wait_duration=0)
        self.run.finish(exit_code=int(status == "failed"))
