"""Train a grid of overrides, each an ordinary run, and compare the runs in a table and a report.

  recipe-run sweep llama_sft --optimizer.lr 1e-4,3e-4,1e-3 --peft.rank 8,16 --output_dir sweeps/first

Commas outside brackets and quotes make a choice, and every combination is a run with a folder of its own in DIR. All
are checked before the first starts. The same command resumes, and keeps its finished runs if you add choices.
"""

import re
from argparse import Namespace
from pathlib import Path

from recipe_engine import RecipeError
from recipe_engine.cli.arguments import Parser
from recipe_engine.job_variables import rank_count


def add_arguments(parser: Parser) -> None:
    parser.add_recipe()
    parser.usage = "%(prog)s RECIPE [OVERRIDE ...] --output_dir DIR [options]"
    add = parser.add_argument
    add("--output_dir", metavar="DIR", help="takes a folder and a log for each run, sweep.jsonl and report.html")
    text = "what to compare, such as task/exact_match (default: the first evaluator's first, else val_loss, else loss)"
    add("--metric", metavar="NAME", help=text)
    add("--mode", choices=("min", "max"), help="which is better (default: min for a loss or a perplexity, else max)")
    text = "each takes one run at a time, such as cuda:0,cuda:1 or cpu,cpu (default: every GPU, else one at a time)"
    add("--devices", metavar="D,D", type=_devices, help=text)


def execute(arguments: Namespace) -> None:
    from recipe_components.sweeping.grid import grid_of

    if rank_count() > 1:
        raise RecipeError(
            "A sweep starts its own processes. Run it without torchrun, with --nproc-per-node if need be."
        )
    if arguments.nproc_per_node is not None and arguments.nproc_per_node < 1:
        raise RecipeError(f"--nproc-per-node must be 1 or more, not {arguments.nproc_per_node}.")
    for word in arguments.stray:
        raise RecipeError(f"command line: `{word}` belongs to no key. Join a key's choices with commas and no spaces.")
    # As any override, the folder may also be written without dashes.
    folders = [arguments.output_dir, *(text for key, text in arguments.overrides if key == "output_dir")]
    overrides = [(key, text) for key, text in arguments.overrides if key != "output_dir"]
    if not folders[-1]:
        raise RecipeError("recipe-run sweep needs --output_dir DIR, the folder that takes all of its runs.")
    if arguments.devices:
        if any(key.removeprefix("--") == "device" for key, _ in overrides):
            raise RecipeError("--device and --devices both say where to train. Give one of them.")
        overrides.append(("device", arguments.devices[0].partition(":")[0]))
    grid = grid_of(overrides)

    from recipe_components.sweeping.sweep import Sweep, run_sweep

    options = arguments.metric, arguments.mode, arguments.devices, arguments.nproc_per_node or 1
    run_sweep(Sweep(arguments.recipe, grid, Path(folders[-1]), *options))


def _devices(text: str) -> list[str]:
    names = ["cuda:0" if name.strip() == "cuda" else name.strip() for name in text.split(",")]
    if not all(re.fullmatch(r"cpu|mps|cuda:\d+", name) for name in names):
        raise RecipeError(f"--devices takes names with commas between them, as cuda:0,cuda:1 or cpu,cpu, not {text}.")
    if len({name.partition(":")[0] for name in names}) > 1:
        raise RecipeError(f"--devices has several types in {text}, whose runs would differ in precision. Keep to one.")
    return names
