"""Writes a model of random bf16 weights, a shard at a time. Arguments: a config's folder, the target."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

_TENSORS_PER_SHARD = 40


def main(shape: str, folder: str) -> None:
    config = AutoConfig.from_pretrained(shape)
    config.save_pretrained(folder)
    with torch.device("meta"):
        parameters = list(AutoModelForCausalLM.from_config(config).named_parameters())
    # Drawing each number would take minutes, so every matrix is another stretch of the same draws.
    draws = torch.randn(max(item.numel() for _, item in parameters) + len(parameters)).mul_(0.02).bfloat16()
    files = {}
    for start in range(0, len(parameters), _TENSORS_PER_SHARD):
        shard = {
            name: draws[at : at + item.numel()].view(item.shape).clone()
            if item.ndim > 1
            else draws.new_ones(item.shape)
            for at, (name, item) in enumerate(parameters[start : start + _TENSORS_PER_SHARD], start)
        }
        filename = f"model-{start:05d}.safetensors"
        save_file(shard, Path(folder, filename), metadata={"format": "pt"})
        files |= dict.fromkeys(shard, filename)
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


if __name__ == "__main__":
    main(*sys.argv[1:])
