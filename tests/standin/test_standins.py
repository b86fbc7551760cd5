"""Starts one process for each stand-in device, and runs all of its tests there."""

import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT, require_program
from tests.standin import KINDS, library

pytestmark = [pytest.mark.standin, pytest.mark.skipif(not library.IS_POSSIBLE, reason="it needs a CPU build of torch")]


def files_with_gpu_tests():
    marked = (path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text("utf-8"))
    return [path for path in marked if ROOT / "tests/standin" not in path.parents]


@pytest.mark.parametrize("name", KINDS)
def test_the_tests_of_a_stand_in_device_pass(name, tmp_path):
    require_program(os.environ.get("CXX", "c++"))
    paths = ["tests/standin/inside", *(files_with_gpu_tests() if name == "cuda" else [])]
    options = ["-q", "--tb=short", "--show-capture=no", "-m", "gpu or standin", "--basetemp", tmp_path]
    command = [sys.executable, "-m", "tests.standin", name, "-m", "pytest", "-p", "no:cacheprovider", *options, *paths]
    result = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        pytest.fail(f"python -m tests.standin {name} -m pytest:\n{result.stdout}", pytrace=False)
