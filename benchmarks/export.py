"""The memory and the time of an export, with and without its verification."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import RECIPE_RUN, print_table

EXPORTS = (
    "--merge --format gguf --no-verify",
    "--merge --format gguf",
    "--merge --format gguf --quantize q4_0",
    "--merge --dtype bf16",
)


def measured(run: Path, to: Path, flags: str) -> dict[str, str]:
    started = time.monotonic()
    process = subprocess.Popen([*RECIPE_RUN, "export", run, "--to", to, *flags.split()], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"export {flags} failed.")
    seconds, size = time.monotonic() - started, sum(path.stat().st_size for path in to.iterdir())
    shutil.rmtree(to)
    peak = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    figures = {"Size, GiB": f"{size / 2**30:.2f}", "Peak, GiB": f"{peak:.2f}", "Time, s": f"{seconds:.0f}"}
    return {"Export": f"`{flags}`", **figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--run", type=Path, help="a LoRA run to export, in place of a new one of two steps")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not (run := arguments.run):
            words = [f"model.pretrained_model_name_or_path={arguments.model}", f"output_dir={scratch}/run"]
            words += ["step_scheduler.max_steps=2", "lr_scheduler.lr_warmup_steps=0", "validation_dataset=null"]
            words += ["evaluators=null"]
            subprocess.run([*RECIPE_RUN, "llama_sft", *words], check=True, stdout=sys.stderr)
            run = Path(scratch, "run")
        print_table([measured(run, Path(scratch, "export"), flags) for flags in EXPORTS])


if __name__ == "__main__":
    main()
