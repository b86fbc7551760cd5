"""The process that trains one run, and its output."""

import os
import re
import signal
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from recipe_engine.config.secrets import without_secrets


def start(words: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """Start `recipe-run` with its output on a pipe, so that it saves and stops even if the sweep is killed outright.

    It stays in the sweep's process group, where a terminal's Ctrl-Z and a scheduler's kill reach it.
    """
    command = [sys.executable, "-P", "-u", "-m", "recipe_engine", *words]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=os.environ | dict(environment), **streams)  # type: ignore[call-overload]


class Process:
    """Copies what a run prints to the end of a log file, without the secrets that a traceback may hold."""

    def __init__(
        self, words: Sequence[str], environment: Mapping[str, str], log_path: Path, secrets: Collection[str]
    ) -> None:
        self.secrets = secrets
        self.log = log_path.open("ab", buffering=0)
        self.child = start(words, environment)
        assert self.child.stdout
        self.pipe = self.child.stdout
        os.set_blocking(self.pipe.fileno(), False)
        self.latest, self.unfinished = ["", ""], b""
        self.is_asked_to_stop = False

    def read_lines(self) -> list[str]:
        """Return the lines that have come since the last call, without waiting."""
        data = self.unfinished + (self.pipe.read() or b"")
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1 if self.child.poll() is None else len(data)
        if not end:
            self.unfinished = data
            return []
        text, self.unfinished = without_secrets(data[:end].decode(errors="replace"), self.secrets), data[end:]
        with suppress(OSError):  # A full disk is for the run to report.
            self.log.write(text.encode())
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        self.latest = [*self.latest, *lines][-2:]
        return lines

    @property
    def last_words(self) -> str:
        """The last line of the output. A list of bad rows ends in a remedy, so the last of them is put before it."""
        before, last = self.latest
        return f"{before} {last}" if re.match(r"(?!warning: ).*?\S:\d+: ", before) else last

    def ask_to_stop(self) -> None:
        """Have it save and stop. Not with SIGINT: after one from the terminal, a second would end it unsaved."""
        if not self.is_asked_to_stop:
            self.is_asked_to_stop = True
            self.child.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """End it at once, with its ranks and its data workers."""
        if self.child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for descendant in psutil.Process(self.child.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        descendant.kill()
            self.child.kill()

    def close(self) -> None:
        self.pipe.close()
        self.log.close()
