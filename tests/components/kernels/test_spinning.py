import os
import subprocess
import sys
import threading
import time

import psutil
import pytest

from recipe_components.kernels import spinning

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torch has GNU OpenMP only there")


@pytest.fixture
def threads(monkeypatch):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(spinning, "SECONDS_BETWEEN_LOOKS", 0.01)
    return max(len(os.sched_getaffinity(0)), 2)


def names():
    return {thread.name for thread in threading.enumerate()}


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_an_idle_team_is_kept_while_the_process_waits_for_cores_and_no_longer(threads, monkeypatch):
    before = psutil.Process().num_threads()
    with spinning.spinning_only_when_alone(threads):
        for _ in range(2):
            monkeypatch.setattr(spinning, "seconds_waited", time.monotonic)
            # The watcher, the team's leader and one thread of OpenMP's own.
            until(lambda: psutil.Process().num_threads() >= before + 3)
            monkeypatch.setattr(spinning, "seconds_waited", lambda: 0)
            until(lambda: psutil.Process().num_threads() <= before + 1)
        monkeypatch.setattr(spinning, "seconds_waited", time.monotonic)
        until(lambda: "idle team" in names())
    assert not {"idle team", "crowding"} & names()


def test_the_wait_behind_a_real_process_on_the_same_core_is_seen():
    usual = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(usual)})
    try:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            before, end = spinning.seconds_waited(), time.thread_time() + 0.3
            while time.thread_time() < end:
                pass
            busy.kill()
    finally:
        os.sched_setaffinity(0, usual)
    assert spinning.seconds_waited() > before + 0.03


@pytest.mark.parametrize("setting", [None, ("OMP_WAIT_POLICY", "active"), ("GOMP_SPINCOUNT", "5")])
def test_nothing_is_done_if_the_user_has_said_how_threads_wait(threads, monkeypatch, setting):
    if setting:
        monkeypatch.setenv(*setting)
    with spinning.spinning_only_when_alone(threads):
        assert ("crowding" in names()) is (setting is None)
