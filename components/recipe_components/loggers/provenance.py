"""What a run was made with, and where."""

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from recipe_engine import BaseRecipe

_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID")


def facts_of(run: BaseRecipe) -> dict[str, str]:
    jobs = (os.environ.get(name, "none") for name in _JOB_VARIABLES)
    facts = {
        **{f"versions.{name}": version for name, version in run.summary["versions"].items()},
        "git_commit": _commit(Path.cwd()) or _commit(run.recipe.path.parent),
        "job_id": next((job for job in jobs if job != "none"), None),
        "host": socket.gethostname(),
        "output_dir": run.output_dir,
        "device": run.mesh.device,
        "precision": run.mesh.precision,
        "ranks": run.mesh.ranks.count,
    }
    return {name: str(value) for name, value in facts.items() if value}


def _commit(folder: Path) -> str | None:
    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", *words]
        return subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=10).stdout.decode().strip()

    with suppress(OSError, UnicodeError, subprocess.SubprocessError):
        return git("rev-parse", "HEAD") + "-dirty" * bool(git("status", "--porcelain", "--untracked-files=no"))
    return None
