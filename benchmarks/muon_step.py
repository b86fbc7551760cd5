"""The time of one step of our Muon against torch's, on the hidden matrices of a GPT."""

import argparse
import statistics
from time import perf_counter

import torch
from measuring import print_table

from recipe_components.optim import Muon


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--blocks", type=int, default=6)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    width = arguments.width
    shapes = [*[(width, width)] * 4, (4 * width, width), (width, 4 * width)] * arguments.blocks
    weights = [torch.nn.Parameter(torch.randn(shape, device=arguments.device)) for shape in shapes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizers = {
        "torch.optim.Muon (bf16)": torch.optim.Muon(weights),
        "ours, `classic` in bf16": Muon(weights, orthogonalizer="classic", precision="half"),
        "ours, by default": Muon(weights),
        "ours, `gram`": Muon(weights, orthogonalizer="gram"),
    }
    times: dict[str, list[float]] = {name: [] for name in optimizers}
    for _ in range(arguments.rounds + 1):
        for name, optimizer in optimizers.items():
            started = perf_counter()
            optimizer.step()
            weights[-1].sum().item()  # Waits for a GPU.
            times[name].append(perf_counter() - started)
    medians = {name: statistics.median(own[1:]) for name, own in times.items()}
    first = next(iter(medians.values()))
    print_table(
        [{"": name, "Step, s": f"{time:.3f}", "/ torch's": f"{time / first:.2f}"} for name, time in medians.items()]
    )


if __name__ == "__main__":
    main()
