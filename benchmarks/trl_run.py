"""One run of TRL, logged in the form of our training.jsonl. Its one argument is the job, as JSON."""

import json
import sys
from datetime import datetime
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
import trl
from datasets import Dataset
from measuring import read_rows, write_rows
from peft import LoraConfig
from rewards import checksum
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from turns import TakeTurns

from recipe_components.models import ByteTokenizer
from recipe_engine.mesh import Mesh, choose_mesh


class StepLog(TrainerCallback):
    def __init__(self, mesh: Mesh, tokens_by_step: list[int], turns: TakeTurns | None) -> None:
        self.turns = turns
        self.mesh = mesh
        self.tokens_by_step = tokens_by_step
        self.lines: list[dict[str, Any]] = []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = perf_counter()

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        if self.turns:
            self.turns.begin()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        if "loss" in logs:
            tokens = self.tokens_by_step[len(self.lines)]
            speed = {"num_tokens_per_step": tokens, "tps": tokens / (perf_counter() - self.started)}
            speed |= self.turns.end() if self.turns else {}
            speed |= {"rollouts/reply_length": logs["completions/mean_length"]} if "reward" in logs else {}
            now = datetime.now().astimezone().isoformat()
            self.lines.append({"timestamp": now, "loss": logs["loss"], "mem": self.mesh.peak_memory_gib(), **speed})
            self.started = perf_counter()


def train(job: dict[str, Any]) -> None:
    mesh = choose_mesh(job["device"], job["precision"])
    # As in our runs: frozen weights in the run's precision, trained ones in fp32.
    dtype = mesh.dtype if job["lora"] else torch.float32
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype)
    tokenizer = ByteTokenizer() if job["byte_tokenizer"] else AutoTokenizer.from_pretrained(job["model"])
    rows, size = read_rows(Path(job["rows"])), job["global_batch_size"]
    kind = job.get("trainer", "SFT")
    lengths = [len(row["input_ids"]) if kind == "SFT" else 1 for row in rows]  # Otherwise speed is in rows.
    turns = TakeTurns(**job["pipes"]) if job["pipes"] else None
    log = StepLog(mesh, [sum(lengths[start : start + size]) for start in range(0, len(rows), size)], turns)
    settings = {"per_device_train_batch_size": size} | job["settings"]
    size *= settings.get("num_generations", 1)  # Its batch sizes then count replies.
    settings |= {} if kind == "GRPO" else {"max_length": None}
    rewards = {"reward_funcs": checksum} if kind == "GRPO" else {}
    config = getattr(trl, f"{kind}Config")(
        output_dir=job["output_dir"],
        max_steps=len(log.tokens_by_step),
        gradient_accumulation_steps=size // settings["per_device_train_batch_size"],
        train_sampling_strategy="sequential",
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        use_cpu=mesh.device.type == "cpu",
        bf16=mesh.precision == "bf16",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    getattr(trl, f"{kind}Trainer")(
        model,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=adapter if job["lora"] else None,
        callbacks=[log],
        **rewards,
    ).train()
    write_rows(Path(job["output_dir"], "training.jsonl"), log.lines)


if __name__ == "__main__":
    train(json.loads(sys.argv[1]))
