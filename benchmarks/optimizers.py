"""Validation loss at equal tokens, with each rate tuned alike, and the bytes that two ranks send.

A rate starts at its usual value and is doubled and halved until both neighbours of the best are worse.
Runs that are already in --folder are not taken again. Further arguments are overrides for all.
"""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from measuring import HERE, RECIPE_RUN, measure, print_table, read_rows

ROUND = 15
COMMON = [
    "dataset.validation_tokens=32768",
    f"step_scheduler={{max_tokens: null, max_steps: {20 * ROUND}, val_every_steps: {2 * ROUND}}}",
    "checkpoint=null",
    "callbacks.export=null",
    "loggers.console=null",
]
WIRE = f"callbacks.wire._target_={HERE / 'wire_bytes.py'}:WireBytes"


class Method(NamedTuple):
    recipe: str
    first_rate: float
    overrides: Sequence[str] = ()
    rate_key: str = "optimizer.lr"
    ranks: int = 1


def orthonormal(name: str, *more: str) -> Method:
    return Method(
        "pretrain_gpt",
        0.02,
        [f"optimizer._target_=recipe_components.optim.{name}", "optimizer.weight_decay=0.01", *more],
    )


PANELS = {
    "One process": {
        "AdamW": Method("pretrain_gpt", 3e-3),
        "Muon": orthonormal("Muon"),
        "NorMuon": orthonormal("NorMuon"),
        "Dion": orthonormal("Dion", "optimizer.rank_fraction=0.25"),
        "Dion2": orthonormal("Dion2"),
    },
    "Two ranks": {
        "Every step": Method("low_communication/adamw", 3e-3, [WIRE], ranks=2),
        "DiLoCo": Method("low_communication/diloco", 3e-3, [WIRE], "optimizer.inner.lr", 2),
        "SparseLoCo": Method("low_communication/sparseloco", 3e-3, [WIRE], "optimizer.inner.lr", 2),
    },
}


def tuned(method: Method, folder: Path, overrides: Sequence[str]) -> dict[float, Path]:
    """The runs by their rate, the best first."""

    def rate(doublings: int) -> float:
        return method.first_rate * 2**doublings

    def loss(doublings: int) -> float:
        place = runs[doublings] = folder / f"{rate(doublings):g}"
        if not ((place / "summary.json").exists() and '"finished"' in (place / "summary.json").read_text()):
            own = [f"{method.rate_key}={rate(doublings)}", f"output_dir={place}", "--nproc-per-node", method.ranks]
            measure([*RECIPE_RUN, method.recipe, *COMMON, *method.overrides, *overrides, *own], place)
        return final_loss(place)

    runs: dict[int, Path] = {}
    best = 0
    while (found := min((best, best - 1, best + 1), key=loss)) != best:
        best = found
    return {rate(doublings): runs[doublings] for doublings in sorted(runs, key=loss)}


def final_loss(run: Path) -> float:
    return read_rows(run / "validation.jsonl")[-1]["val_loss"] or math.inf


def traffic(run: Path) -> dict[str, str]:
    """Over the second round, which has no validation in it."""
    steps = read_rows(run / "training.jsonl")
    on_wire = steps[2 * ROUND - 1]["wire/bytes"] - steps[ROUND - 1]["wire/bytes"]
    logged = sum(step["communication/bytes_sent"] for step in steps[ROUND : 2 * ROUND])
    return {f"Bytes in {ROUND} steps, on the wire": f"{on_wire:,}", "As logged": f"{logged:,}"}


def plot(best: dict[str, dict[str, Path]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((5 * len(best), 3.6), layout="constrained")
    for axes, (title, runs) in zip(
        figure.subplots(1, len(best), sharey=True, squeeze=False)[0], best.items(), strict=True
    ):
        for name, run in runs.items():
            each = read_rows(run / "training.jsonl")[0]["num_label_tokens"]
            lines = read_rows(run / "validation.jsonl")[1:]
            axes.plot(
                [line["step"] * each / 1000 for line in lines], [line["val_loss"] for line in lines], ".-", label=name
            )
        axes.set(title=title, xlabel="thousands of tokens", ylabel="validation loss")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("text", type=Path)
    parser.add_argument("--folder", type=Path, default=Path("outputs/optimizers"))
    parser.add_argument("--plot", type=Path, default=Path("optimizers.png"))
    parser.add_argument("--panels", nargs="+", choices=list(PANELS), default=list(PANELS))
    arguments, overrides = parser.parse_known_args()
    overrides, best = [f"dataset.path={arguments.text}", *overrides], {}
    for title in arguments.panels:
        rows, best[title] = [], {}
        for name, method in PANELS[title].items():
            runs = tuned(method, arguments.folder / name.replace(" ", "_"), overrides)
            rate, best[title][name] = next(iter(runs.items()))
            others = ", ".join(f"{final_loss(run):.3f} at {own:g}" for own, run in sorted(runs.items()) if own != rate)
            rows.append(
                {title: name, "Best rate": f"{rate:g}", "Loss": f"{final_loss(runs[rate]):.3f}", "Others": others}
            )
            rows[-1] |= traffic(runs[rate]) if method.ranks > 1 else {}
        print_table(rows)
    plot(best, arguments.plot)


if __name__ == "__main__":
    main()
