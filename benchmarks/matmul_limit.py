"""For speed.py: the best rate of one large matmul, and a model's sizes. Arguments: model, device, precision."""

import json
import sys

import torch
from torch.utils.benchmark import Timer
from transformers import AutoConfig, AutoModelForCausalLM

from recipe_components.models.heap import treat_freed_memory
from recipe_components.models.matmul import CpuMatmuls, is_onednn_faster, multiplying, product
from recipe_engine.mesh import choose_mesh


def main(name: str, device: str, precision: str) -> None:
    mesh = choose_mesh(device, precision)
    size = 2048 if mesh.device.type == "cpu" else 8192
    a, b = torch.randn(2, size, size, device=mesh.device, dtype=mesh.dtype)
    timer = Timer("product(a, b)", globals={"product": product, "a": a, "b": b}, num_threads=torch.get_num_threads())
    treat_freed_memory("keep")
    with multiplying(CpuMatmuls(by_onednn=is_onednn_faster())):
        seconds = min(timer.blocked_autorange(min_run_time=5).times)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    head, embedding = model.get_output_embeddings().weight, model.get_input_embeddings().weight
    inner = [weight for weight in model.parameters() if weight.ndim > 1 and weight not in {head, embedding}]
    sizes = {"in_blocks": sum(weight.numel() for weight in inner), "in_head": head.numel()}
    print(json.dumps({"flops": 2 * size**3 / seconds, **sizes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
