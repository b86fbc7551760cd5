"""Carries out one check, so that neither its failure nor its messages reach the others."""

import getpass
import logging
import os
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from recipe_components import trials
from recipe_engine.config.targets import raised_at
from recipe_engine.errors import first_line, printable
from recipe_engine.files import with_home

# It returns a few words on what it found.
Check = Callable[[], str]


class Failed(Exception):
    """A result is wrong."""


class NotAvailable(Exception):
    """This machine has nothing for the check to try, which is no failure."""


class Outcome(NamedTuple):
    """`ok` is None for a check that is not available."""

    name: str
    ok: bool | None
    detail: str
    seconds: float

    def __str__(self) -> str:
        verdict = {True: "ok", False: "FAILED", None: "-"}[self.ok]
        return f"{verdict:<8}{self.name}" + (f": {self.detail}" if self.detail else "")


def carry_out(name: str, check: Check) -> Outcome:
    started = perf_counter()
    ok: bool | None
    try:
        with _quietly() as left_out:
            ok, detail = True, check()
        if left_out:  # The result is right only because the run went without that kernel.
            ok, detail = False, left_out[0].partition(" The run is slower")[0]
    except NotAvailable as reason:
        ok, detail = None, str(reason)
    except Failed as failure:
        ok, detail = False, str(failure)
    except Exception as error:  # Finding such errors is what this is for.
        ok, detail = False, f"{type(error).__name__}: {first_line(error)} ({raised_at(error)})"
    return Outcome(name, ok, anonymous(detail) if ok is False else detail, round(perf_counter() - started, 2))


def require_close(what: str, found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float) -> str:
    """Compare tensor by tensor, since a wrong norm would be lost among the matrices."""
    if found.keys() != expected.keys():
        raise Failed(f"there is no {what} of {min(found.keys() ^ expected.keys())} on one side")
    shares = {name: (found[name] - own).norm() / own.norm().clamp(min=1e-12) for name, own in expected.items()}
    worst = max(shares, key=lambda name: float(shares[name].nan_to_num(torch.inf)))
    if not shares[worst] <= tolerance:
        raise Failed(f"the {what} of {worst} differs by {shares[worst]:.2%}, and {tolerance:.2%} is allowed")
    return f"each {what} is within {shares[worst]:.0e}" if shares[worst] else "the same, bit for bit"


def anonymous(text: str) -> str:
    """Take out what must not go into a bug report: secrets, folders, and the names of the user and the host."""
    for name, value in os.environ.items():
        if re.search("TOKEN|KEY|SECRET|PASSWORD", name) and len(value) >= 8:
            text = text.replace(value, "<secret>")
    text = text.replace(str(with_home("~")).rstrip("/") or "~", "~")
    text = re.sub(r"(?<![\w.])~?/(?:[^\s/'\"]+/)+", ".../", text)
    names = {socket.gethostname(): "<host>"}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    for name, placeholder in names.items():
        text = re.sub(rf"\b{re.escape(name)}\b", placeholder, text)
    return printable(text)


class _LeftOut(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == trials.log.name:
            self.messages.append(record.getMessage())


@contextmanager
def _quietly() -> Iterator[list[str]]:
    """Hold back the messages of the trial runs, and yield those about kernels that are left out."""
    handler, usual = _LeftOut(), logging.root.handlers
    logging.root.handlers = [handler]
    try:
        yield handler.messages
    finally:
        logging.root.handlers = usual
