import io
import logging
import sys

from recipe_components import progress
from recipe_components.progress import progress_bar, with_progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_on_a_terminal_an_inner_bar_goes_under_the_outer_and_only_that_stays(monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    with progress_bar("", 6, stays=True) as outer:
        with progress_bar("Evaluating [bold]\x1b", 4):
            pass
        outer.update(6, "done")
    assert r"Evaluating [bold]\x1b 0/4" in screen.getvalue()
    last = screen.getvalue().rpartition("\x1b[2K")[2]
    assert "6/6" in last and "done" in last and "Evaluating" not in last


def test_in_a_pipe_slow_work_gets_a_line_now_and_then(monkeypatch, caplog):
    clock = [0]
    monkeypatch.setattr(progress, "monotonic", lambda: clock[0])
    with caplog.at_level(logging.INFO, "recipe_components"):
        for _ in with_progress(range(5), "Reading"):
            clock[0] += 20
    assert caplog.messages == ["Reading: 2/5", "Reading: 4/5"]
