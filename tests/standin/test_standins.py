"""Starts one process for each stand-in device, and runs all of its tests there."""

import os
import subprocess
import sys

import pytest
from gpu import files_with_gpu_tests

from tests.helpers import ROOT, require_program
from tests.standin import KINDS, library

pytestmark = [pytest.mark.standin, pytest.mark.skipif(not library.IS_POSSIBLE, reason="it needs a CPU build of torch")]


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    """All are started at once, and share the cores."""
    require_program(os.environ.get("CXX", "c++"))
    started = {}
    for name in KINDS:
        folder = tmp_path_factory.mktemp(name)
        paths = ["tests/standin/inside", *(files_with_gpu_tests() if name == "cuda" else [])]
        options = ["-q", "--tb=short", "--show-capture=no", "-m", "gpu or standin", "--basetemp", folder / "tests"]
        command = [sys.executable, "-m", "tests.standin", name, "-m", "pytest", "-p", "no:cacheprovider", *options]
        with (folder / "output").open("w") as output:
            started[name] = subprocess.Popen([*command, *paths], cwd=ROOT, stdout=output, stderr=output), folder
    yield started
    for process, _ in started.values():
        process.kill()
        process.wait()


@pytest.mark.parametrize("name", KINDS)
def test_the_tests_of_a_stand_in_device_pass(processes, name):
    process, folder = processes[name]
    if process.wait():
        pytest.fail(f"python -m tests.standin {name} -m pytest:\n{(folder / 'output').read_text()}", pytrace=False)
