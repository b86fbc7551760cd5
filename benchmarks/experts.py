"""A LoRA step on a mixture of 64 experts with 4 to a token, beside stock peft's on the same adapter and the same rows.

The rows have one length and the vocabulary is small, so that packing and the tiled head gain next to nothing.
"""

import argparse
import statistics
import tempfile
from pathlib import Path
from time import perf_counter

import torch
from measuring import RECIPE_RUN, measure, print_table, random_rows, write_rows
from peft import AutoPeftModelForCausalLM
from transformers import AutoConfig, AutoModelForCausalLM

CONFIG = {"vocab_size": 512, "hidden_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 8, "head_dim": 128}
CONFIG |= {"num_key_value_heads": 4, "moe_intermediate_size": 512, "num_experts": 64, "num_experts_per_tok": 4}
RECIPE = """
model: {pretrained_model_name_or_path: base}
tokenizer: {_target_: recipe_components.models.ByteTokenizer}
peft: {rank: 16}
dataset: {path: rows.jsonl}
optimizer: {lr: 1e-4}
checkpoint: null
"""
LENGTH, STEPS = 256, 6


def stock_speed(adapter: Path, rows: torch.Tensor) -> float:
    model = AutoPeftModelForCausalLM.from_pretrained(adapter, is_trainable=True).train()
    optimizer = torch.optim.AdamW([own for own in model.parameters() if own.requires_grad], lr=1e-4, fused=True)
    speeds = []
    for batch in rows.chunk(STEPS):
        started = perf_counter()
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        speeds.append(batch.numel() / (perf_counter() - started))
    return statistics.median(speeds[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, table = parser.parse_args().rounds, []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **CONFIG)).save_pretrained(folder / "base")
        (folder / "recipe.yaml").write_text(RECIPE)
        for size in (1, 4, 16):
            write_rows(folder / "rows.jsonl", rows := random_rows(size * STEPS, LENGTH))
            steps = f"step_scheduler={{global_batch_size: {size}, local_batch_size: {size}}}"
            speeds = []
            for run in (folder / f"{size}_{number}" for number in range(rounds)):
                ours = measure([*RECIPE_RUN, folder / "recipe.yaml", steps, f"output_dir={run}"], run).tps
                speeds.append((ours, stock_speed(run / "model", torch.tensor([row["input_ids"] for row in rows]))))
            ours, stock = map(statistics.median, zip(*speeds, strict=True))
            figures = {"Ours, tokens/s": f"{ours:,.0f}", "peft's": f"{stock:,.0f}", "Ratio": f"{ours / stock:.2f}x"}
            table.append({"Tokens in a step": f"{size * LENGTH:,}"} | figures)
    print_table(table)


if __name__ == "__main__":
    main()
