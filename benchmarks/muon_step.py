"""The time of one step of our Muon against torch's. On CUDA, also Newton-Schulz with and without its Triton kernel."""

import argparse
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter

import torch
from measuring import print_table

from recipe_components.optim import Muon
from recipe_components.optim.orthogonalizers import orthogonalized
from recipe_components.optim.symmetric import NEWTON_SCHULZ, PLAIN, mirrored, products_for

# In the batches that Muon makes of them.
SHAPES = {
    "GPT-2, attention": (48, 768, 768),
    "Qwen3-0.6B, keys": (56, 1024, 1024),
    "Qwen3-0.6B, MLP": (21, 3072, 1024),
    "Llama-3.2-1B, MLP": (4, 2048, 8192),
    "Llama-3-8B, attention": (4, 4096, 4096),
    "Llama-3-8B, MLP up": (1, 14336, 4096),
    "Llama-3-8B, MLP down": (1, 4096, 14336),
    "One small matrix": (1, 1024, 1024),
}


def medians(works: Mapping[str, Callable[[], object]], device: torch.device, rounds: int) -> dict[str, float]:
    """Time each in turn. The first round warms up."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds + 1):
        for name, work in works.items():
            started = perf_counter()
            work()
            torch.ones((), device=device).item()  # Waits for a GPU.
            times[name].append(perf_counter() - started)
    return {name: statistics.median(own[1:]) for name, own in times.items()}


def compare_optimizers(width: int, blocks: int, device: torch.device, rounds: int) -> None:
    shapes = [*[(width, width)] * 4, (4 * width, width), (width, 4 * width)] * blocks
    weights = [torch.nn.Parameter(torch.randn(shape, device=device)) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    steps = {
        "torch.optim.Muon (bf16)": torch.optim.Muon(weights).step,
        "ours, `classic` in bf16": Muon(weights, orthogonalizer="classic", precision="half").step,
        "ours, by default": Muon(weights).step,
        "ours, `gram`": Muon(weights, orthogonalizer="gram").step,
    }
    times = medians(steps, device, rounds)
    first = next(iter(times.values()))
    print_table(
        [{"": name, "Step, s": f"{time:.3f}", "/ torch's": f"{time / first:.2f}"} for name, time in times.items()]
    )


def compare_kernels(device: torch.device, rounds: int) -> None:
    rows = []
    for name, shape in SHAPES.items():
        matrices = torch.randn(shape, device=device)
        ways = {"plain": PLAIN, "kernel": mirrored()}
        works = {way: partial(orthogonalized, matrices, "polar_express", True, 1e-8, own) for way, own in ways.items()}
        times = medians(works, device, rounds)
        plain, ours = works["plain"](), works["kernel"]()
        wide = (matrices.mT if shape[1] > shape[2] else matrices).bfloat16()
        alone = medians({way: partial(own.gram, wide) for way, own in ways.items()}, device, rounds)
        rows.append(
            {
                "Five steps in bf16": f"{name}, {' x '.join(map(str, shape))}",
                "Plain, ms": f"{times['plain'] * 1e3:.2f}",
                "Kernel / plain": f"{times['kernel'] / times['plain']:.2f}",
                "The same, for X @ X.mT alone": f"{alone['kernel'] / alone['plain']:.2f}",
                "Difference": f"{(ours - plain).norm() / plain.norm():.2%}",
                "Muon uses it": "no" if products_for(wide) is PLAIN else "yes",
            }
        )
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, help="by default 256, and 2048 on CUDA")
    parser.add_argument("--blocks", type=int, default=6)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    device, rounds = arguments.device, arguments.rounds
    compare_optimizers(arguments.width or (2048 if device.type == "cuda" else 256), arguments.blocks, device, rounds)
    if NEWTON_SCHULZ.suits(device, torch.bfloat16):
        compare_kernels(device, rounds)


if __name__ == "__main__":
    main()
