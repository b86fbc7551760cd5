"""Writes TensorBoard's event files."""

import io
import os
import socket
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.metadata import create_summary_metadata
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboard.util.tensor_util import make_tensor_proto

from recipe_components.tracking.client import Client, Handle, Row, Start, Status


class TensorBoardClient(Client):
    def __init__(self, log_dir: Path) -> None:
        super().__init__()
        self.folder = log_dir
        self.step = 0

    def connect(self, handle: Handle | None) -> Handle:
        """A new file each time, since a failed write may have torn the last. They are read in the order of names."""
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        self.file = RecordWriter(path.open("wb"))
        self._write(0, file_version="brain.Event:2")
        return {"place": str(self.folder)}

    def start(self, start: Start) -> None:
        # This has readers forget the steps that are about to be taken again.
        self._write(start.step and start.step + 1, session_log=SessionLog(status=SessionLog.START))
        facts = "\n".join(f"{name}: {value}" for name, value in start.facts.items())
        self._summarize(start.step, [_text("recipe", start.recipe), _text("run", facts), _text("status", "running")])

    def metrics(self, rows: Sequence[Row]) -> None:
        for step, when, values in rows:
            self._summarize(step, [Summary.Value(tag=name, simple_value=item) for name, item in values.items()], when)

    def samples(self, step: int, samples: Sequence[tuple[str, str | None, Path | None]]) -> None:
        values = []
        for number, (prompt, text, path) in enumerate(samples, 1):
            if path:
                values += [_picture(f"samples/{number}", path), _text(f"samples/{number}/prompt", prompt)]
            else:
                values.append(_text(f"samples/{number}/text", f"{prompt}\n\n{text}"))
        self._summarize(step, values)

    def end(self, status: Status, reason: str) -> None:
        self._summarize(self.step, [_text("status", f"{status}: {reason}")])

    def _summarize(self, step: int, values: Sequence[Any], when: float | None = None) -> None:
        self.step = max(self.step, step)
        self._write(step, when, summary=Summary(value=values))

    def _write(self, step: int, when: float | None = None, **content: Any) -> None:
        self.file.write(Event(wall_time=when or time.time(), step=step, **content).SerializeToString())
        self.file.flush()


def _text(tag: str, text: str) -> Any:
    # TensorBoard reads text as Markdown, in which an indented block stays as it is.
    block = textwrap.indent(text, "    ", lambda line: True).encode(errors="replace")
    return Summary.Value(tag=tag, metadata=create_summary_metadata(None, None), tensor=make_tensor_proto(block))


def _picture(tag: str, path: Path) -> Any:
    data = _as_gif(path) if path.suffix == ".mp4" else path.read_bytes()
    width, height = Image.open(io.BytesIO(data)).size
    return Summary.Value(tag=tag, image=Summary.Image(width=width, height=height, encoded_image_string=data))


def _as_gif(path: Path) -> bytes:
    """The only moving picture that TensorBoard shows."""
    import av

    with av.open(str(path)) as video:
        milliseconds = 1000 / float(video.streams.video[0].average_rate or 8)
        first, *others = (frame.to_image() for frame in video.decode(video=0))
    first.save(gif := io.BytesIO(), "GIF", save_all=True, append_images=others, duration=milliseconds, loop=0)
    return gif.getvalue()
