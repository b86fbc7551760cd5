"""A hybrid's forward and backward pass on packed examples, beside the same examples padded. The weights are random."""

import argparse
import random
import statistics
from time import perf_counter

import torch
from measuring import print_table
from transformers import AutoConfig, AutoModelForCausalLM

from recipe_components.lm import LanguageModel, packed

SIZE = {"vocab_size": 1024, "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4}
MODELS = {
    "lfm2": {"layer_types": ["conv"] * 3 + ["full_attention"]},
    "qwen3_5_text": {"head_dim": 64, "linear_num_key_heads": 4, "linear_num_value_heads": 4},
    "bamba": {"attn_layer_indices": [3], "mamba_n_heads": 16, "mamba_d_state": 16, "mamba_chunk_size": 64},
}
# The shortest and longest example, and how many there are.
BATCHES = {"8 of 32 to 384": (32, 384, 8), "32 of 8 to 48": (8, 48, 32), "8 of 120 to 128": (120, 128, 8)}


def seconds(lm: LanguageModel, rows: list[torch.Tensor]) -> float:
    started = perf_counter()
    torch.cat(lm.token_logprobs(packed([{"input_ids": row, "labels": row} for row in rows]))).sum().backward()
    torch.get_device_module(lm.mesh.device).synchronize()
    return perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    table = []
    for name, settings in MODELS.items():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SIZE, **HEADS, **settings))
        ways = [LanguageModel(model.to(arguments.device), attention_per_example=packs) for packs in (False, True)]
        table.append({"Model": name})
        for label, (shortest, longest, count) in BATCHES.items():
            chance = random.Random(0)
            rows = [torch.randint(1024, (chance.randint(shortest, longest),)) for _ in range(count)]
            # In turns, so that both meet the same load on the machine. The first turn warms up.
            turns = [[seconds(lm, rows) for lm in ways] for _ in range(arguments.repeats + 1)][1:]
            table[-1][label] = f"{statistics.median(padded / ours for padded, ours in turns):.2f}x"
    print_table(table)


if __name__ == "__main__":
    main()
