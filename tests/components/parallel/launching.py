"""Runs many recipes in one launch of torchrun. Run as a module, this file is one rank."""

import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from tests.helpers import ROOT, free_port

_SECONDS = 420


def environment():
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "components")]),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }


def start(*words, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL, "text": True}
    return subprocess.Popen([str(word) for word in words], **{"env": environment(), **pipes, **options})


def finish(process):
    """Its output. If it hangs, it is ended with all that it has started."""
    try:
        return process.communicate(timeout=_SECONDS)[0]
    except subprocess.TimeoutExpired:
        for child in psutil.Process(process.pid).children(recursive=True):
            child.send_signal(signal.SIGKILL)
        process.kill()
        raise AssertionError(f"It hangs:\n{process.communicate()[0][-5000:]}") from None


def torchrun(ranks, *options, port=None):
    meeting = ["--master-addr", "127.0.0.1", "--master-port", port or free_port()]
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *meeting, *options]


def run_cases(ranks, recipe, cases, folder):
    """Each case is overrides, and runs in `folder`/its name unless they say otherwise. It may have a `recipe_path`."""
    (folder / "cases.json").write_text(json.dumps(cases, default=str))
    output = finish(start(*torchrun(ranks), "-m", "tests.components.parallel.launching", recipe, cwd=folder))
    (folder / "output.txt").write_text(output)


def outcome(folder, name):
    """What the first rank's run raised, or None, and its warnings."""
    note = folder / f"{name}.json"
    assert note.exists(), (folder / "output.txt").read_text()[-6000:]
    return json.loads(note.read_text())


def _be_a_rank(recipe):
    import recipe_engine
    from recipe_engine.errors import TrainingError

    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.root.addHandler(handler)
    for name, overrides in json.loads(Path("cases.json").read_text()).items():
        print(f"=== {name}", flush=True)
        warnings.clear()
        error = None
        try:
            recipe_engine.run(
                overrides.pop("recipe_path", recipe), {"output_dir": name, "loggers.console": None} | overrides
            )
        except (recipe_engine.RecipeError, TrainingError, SystemExit) as raised:
            error = f"{type(raised).__name__}: {raised}"
        if os.environ["RANK"] == "0":
            Path(f"{name}.json").write_text(json.dumps({"error": error, "warnings": warnings}))


if __name__ == "__main__":
    _be_a_rank(sys.argv[1])
