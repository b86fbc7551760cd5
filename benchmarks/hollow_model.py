"""Writes a bf16 model of full size that takes little disk. Arguments: a config's folder, the target.

Beyond the first block, large matrices are holes in the file, which read as zeros. A run on it takes the memory and does
the arithmetic of a real one, but it does not wait for a disk.
"""

import json
import sys
from itertools import accumulate
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

# A router is smaller, so tokens still spread over the experts.
_LARGE = 2**20


def main(shape: str, folder: str) -> None:
    config = AutoConfig.from_pretrained(shape)
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    tensors = revert_weight_conversion(model, model.state_dict())
    edges = list(accumulate((2 * own.numel() for own in tensors.values()), initial=0))
    header = {
        name: {"dtype": "BF16", "shape": list(own.shape), "data_offsets": edges[at : at + 2]}
        for at, (name, own) in enumerate(tensors.items())
    }
    text, draws = json.dumps(header).encode(), torch.randn(2**24 + 1).mul_(0.02).bfloat16()
    with Path(folder, "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + edges[-1])
        for start, (name, own) in zip(edges, tensors.items(), strict=False):
            if own.numel() < _LARGE or ".layers." not in name or ".layers.0." in name:
                file.seek(8 + len(text) + start)
                values = draws.roll(start % 9973) if own.ndim > 1 else draws.new_ones(own.numel())
                for done in range(0, own.numel(), len(values)):
                    file.write(values[: own.numel() - done].view(torch.uint8).numpy().data)


if __name__ == "__main__":
    main(*sys.argv[1:])
