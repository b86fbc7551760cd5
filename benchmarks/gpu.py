"""All that needs a CUDA device, with no network and in under ten minutes: `doctor`, the tests and the benchmarks.

The results go to one Markdown file, part by part. A part that fails or runs out of time does not stop the others.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from measuring import HERE, RECIPE_RUN

ROOT = HERE.parent
# For all parts together. The last gets what the others have left.
_SECONDS = 585
# What LoRA on the 8B shape needs without swap.
_RESIDENT_GIB = 44
_LINES_OF_A_FAILURE = 60


class Part(NamedTuple):
    title: str
    seconds: float
    command: list[str]


def files_with_gpu_tests() -> list[str]:
    """Only these are collected, since others import packages that a GPU's machine need not have."""
    files = sorted(path for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text(encoding="utf-8"))
    return [str(path.relative_to(ROOT)) for path in files]


def parts(gib: float) -> dict[str, Part]:
    speed = ["benchmarks/speed.py", "--device", "cuda", "--precision", "bf16", "--llama-8b-shape", "--modes", "lora"]
    speed += ["--global-batch-size", "12", "--steps", "3", "--swap-memory", "6", "--swap-batch-sizes", "3", "--trl"]
    speed += ["batch-1"] * bool(gib >= _RESIDENT_GIB and find_spec("trl"))
    speed += ["--local-batch-sizes", *["1"] * (gib >= _RESIDENT_GIB)]
    tests = ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "--disable-warnings", "-n", "auto", "--maxprocesses", "8"]
    tests += files_with_gpu_tests()
    return {
        "doctor": Part("doctor", 120, [*RECIPE_RUN[1:], "doctor", "--device", "cuda"]),
        "tests": Part("The gpu tests", 150, tests),
        "muon": Part("Muon", 40, ["benchmarks/muon_step.py", "--device", "cuda"]),
        "speed": Part("LoRA on Llama-3-8B's shape, 4,096 tokens a row", _SECONDS, speed),
    }


def run(part: Part) -> tuple[bool, str]:
    """Return whether the part succeeded, and its section of the results."""
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
    started = monotonic()
    # A part that is killed cannot delete its model itself.
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err, tempfile.TemporaryDirectory() as own:
        # The compiler's cache would move with it, and every part would compile anew.
        cache = {"TORCHINDUCTOR_CACHE_DIR": str(ROOT / "outputs/compiled")}
        options = {"cwd": ROOT, "env": cache | offline | {"TMPDIR": own}, "stdout": out, "stderr": err}
        process = subprocess.Popen([sys.executable, *part.command], process_group=0, **options)
        try:
            outcome = f"failed with status {status}" if (status := process.wait(part.seconds)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        out.seek(0), err.seek(0)
        lines = out.readlines() + ([] if outcome == "passed" else err.readlines()[-_LINES_OF_A_FAILURE:])
    summary = f"`python {' '.join(part.command)}` {outcome} after {monotonic() - started:.0f} s."
    return outcome == "passed", f"## {part.title}\n\n{summary}\n\n```\n{''.join(lines).strip()}\n```\n\n"


def card_gib() -> float:
    """Ask in another process, so that this one holds none of the card."""
    question = "import torch; print(torch.cuda.mem_get_info()[1] / 2**30 if torch.cuda.is_available() else 0)"
    return float(subprocess.check_output([sys.executable, "-c", question]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--to", type=Path, default=Path("outputs/gpu.md"))
    parser.add_argument("--parts", nargs="+", choices=list(parts(0)), default=list(parts(0)))
    arguments = parser.parse_args()
    if not (gib := card_gib()):
        sys.exit("torch finds no CUDA device. On any other device, run `recipe-run doctor`.")
    arguments.to.parent.mkdir(parents=True, exist_ok=True)
    results, failed, deadline = "# On a GPU\n\n", [], monotonic() + _SECONDS
    for name in arguments.parts:
        part = parts(gib)[name]
        has_passed, section = run(part._replace(seconds=min(part.seconds, deadline - monotonic())))
        print(section, end="", flush=True)
        results += section
        failed += [] if has_passed else [name]
        arguments.to.write_text(results, encoding="utf-8")
    print(f"The results are in {arguments.to}.")
    sys.exit(f"Not passed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
