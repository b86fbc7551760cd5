"""The time that `recipe-run plan` estimates against that of real steps, with `doctor` run before each case."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import RECIPE_RUN, measure, print_table, random_rows, write_rows

SHORT = ["step_scheduler.max_steps=4", "step_scheduler.num_epochs=null", "callbacks.export=null"]
SHORT += ["validation_dataset=null", "step_scheduler.val_every_steps=null"]
SHORT += ["checkpoint=null", "step_scheduler.ckpt_every_steps=null"]


def cases(folder: Path) -> dict[str, list[str]]:
    rows = write_rows(folder / "long.jsonl", random_rows(4, 1024))
    long = ["llama_sft", f"dataset.path={rows}", "step_scheduler={global_batch_size: 1, local_batch_size: 1}"]
    return {
        "LoRA, short chats": ["llama_sft", "swap=null"],
        "the same, one at a time": ["llama_sft", "swap=null", "step_scheduler.local_batch_size=1"],
        "the same, swapped": ["llama_sft"],
        "full training, short chats": ["llama_full"],
        "LoRA, 1,024 tokens": [*long, "swap=null"],
        "the same, within 1.4 GiB": [*long, "swap.memory=1.4GiB"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device, table = parser.parse_args().device, []
    with tempfile.TemporaryDirectory() as folder:
        for number, (name, case) in enumerate(cases(Path(folder)).items()):
            subprocess.run([*RECIPE_RUN, "doctor", "--device", device], check=True, stdout=sys.stderr)
            words, output = [*case, *SHORT, "evaluators=null", f"device={device}"], Path(folder) / str(number)
            planned = json.loads(subprocess.check_output([*RECIPE_RUN, "plan", *words, "--json"]))["time"]["seconds"]
            steps = measure([*RECIPE_RUN, *words, f"output_dir={output}"], output).steps
            real = sum(step["num_tokens_per_step"] / step["tps"] for step in steps)
            load = f"{os.getloadavg()[0]:.1f}"
            table.append({"": name, "Steps, s": f"{real:.1f}", "Planned / real": f"{planned / real:.2f}", "Load": load})
    print_table(table)


if __name__ == "__main__":
    main()
