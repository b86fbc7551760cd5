"""Show what the model is taught, without loading the model. This also fills the data cache."""

import itertools
import json
import logging
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from recipe_engine import ENDLESS, RecipeError
from recipe_engine.cli.arguments import Parser, recipe_from
from recipe_engine.declarations import DatasetInfo
from recipe_engine.errors import printable, suggest

log = logging.getLogger(__name__)

_IGNORE_INDEX = -100  # That of `data.examples`, whose package would import torch.
_STREAM_SAMPLE = 1000
_LABELS = {"chosen": "desirable", "rejected": "undesirable"}

# An item's examples as input_ids and labels: a preference's by side, and any other under an empty name.
Sides = dict[str, dict[str, list[int]]]


@runtime_checkable
class HasLatents(Protocol):
    """A data set of encoded images or videos, which has no tokens to show."""

    def described(self) -> Iterator[dict[str, Any]]:
        """Yield the facts of each example."""

    def decode_to(self, folder: Path) -> int:
        """Write each example as a picture or a video, and return their number."""


def add_arguments(parser: Parser) -> None:
    parser.add_recipe()
    parser.add_argument("--json", action="store_true", help="print every example's input_ids and labels, a line each")
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="how many to show as text (default: 3)")
    parser.add_argument("--slot", default="dataset", help="which data set, such as validation_dataset")
    parser.add_argument("--decode", type=Path, metavar="DIR", help="turn cached latents back into images, there")


def execute(arguments: Namespace) -> None:
    with redirect_stdout(sys.stderr):  # A component's own prints must not end up among the results.
        dataset, tokenizer, report = _build(arguments)
    if isinstance(dataset, HasLatents):
        return _show_media(dataset, arguments, report)
    if arguments.decode:
        raise RecipeError(f"--decode: {type(dataset).__name__} has no latents. Leave it out.")
    if arguments.json:
        for level, line in report:
            log.log(level, line)
        for sides in _items(dataset):
            print(json.dumps(sides.get("", sides)))
        return
    from recipe_components.data.info import TokenDatasetInfo

    continues = TokenDatasetInfo(dataset).continues
    for index, sides in enumerate(itertools.islice(_items(dataset), max(arguments.examples, 0))):
        origin = (
            f", from the same conversation as example {index}" if continues is not None and continues[index] else ""
        )
        for side, example in sides.items():
            name = f"pair {index + 1}, {side}" if len(sides) > 1 else f"row {index + 1}, {_LABELS.get(side)}"
            name = name if side else f"example {index + 1}{origin}"
            marked = f", the {'judged' if side else 'taught'} ones between ⟦ and ⟧"
            has_labels = set(example["labels"]) != {_IGNORE_INDEX}
            print(f"--- {name}: {len(example['input_ids'])} tokens{marked if has_labels else ''}")
            print(printable(_marked(example["input_ids"], example["labels"], tokenizer)))
    print(f"--- {_lengths(dataset)}")
    for _, line in report:
        print(printable(line))


def _show_media(dataset: HasLatents, arguments: Namespace, report: list[tuple[int, str]]) -> None:
    for level, line in report:
        log.log(level, line)
    for described in itertools.islice(dataset.described(), None if arguments.json else max(arguments.examples, 0)):
        facts = "  ".join(f"{key}: {item}" for key, item in described.items())
        print(json.dumps(described) if arguments.json else printable(facts))
    if arguments.decode:
        log.info(f"{dataset.decode_to(arguments.decode):,} files are decoded into {arguments.decode}.")


def _build(arguments: Namespace) -> tuple[Any, Any, list[tuple[int, str]]]:
    recipe = recipe_from(arguments, needs_inputs=True)

    from recipe_components.evaluation.leaks import count_leaks, last_prompts, leak_report
    from recipe_engine.assemble import Assembler, report_of
    from recipe_engine.mesh import choose_mesh
    from recipe_engine.rng import Generators

    try:  # Encoders that fill a cache run where the training will.
        mesh = choose_mesh(recipe.device, recipe.precision)
    except RecipeError:
        mesh = choose_mesh("cpu", recipe.precision)
    parts = Assembler(recipe, mesh)
    Generators().seed(recipe.seed)
    tokenizer = parts.build_tokenizer()
    datasets = parts.build_datasets()
    if arguments.slot not in datasets:
        hint = suggest(arguments.slot, datasets, f"It has {', '.join(datasets)}.")
        raise RecipeError(f"--slot: the recipe has no data set {arguments.slot}.{hint}")
    judged = last_prompts({slot: own for slot, own in datasets.items() if slot != "dataset"})
    leaks = list(leak_report(count_leaks(datasets["dataset"], judged)))
    return datasets[arguments.slot], tokenizer, report_of(datasets[arguments.slot]) + leaks


def _items(dataset: Any) -> Iterator[Sides]:
    """Yield the items in file order, and a stream's only once."""
    from recipe_components.data.collating import sides_of

    for item in dataset.one_pass() if len(dataset) == ENDLESS else map(dataset.__getitem__, range(len(dataset))):
        yield {side: _tokens_of(example, dataset) for side, example in sides_of(item).items()}


def _tokens_of(example: Any, dataset: Any) -> dict[str, list[int]]:
    if not isinstance(example, Mapping) or "input_ids" not in example:
        raise RecipeError(f"{type(dataset).__name__} gives examples without input_ids, so there is no text to show.")
    return {key: [int(token) for token in example.get(key, example["input_ids"])] for key in ("input_ids", "labels")}


def _lengths(dataset: Any) -> str:
    from recipe_components.data.info import TokenDatasetInfo

    is_endless, unit = len(dataset) == ENDLESS, TokenDatasetInfo(dataset).item_name
    items = itertools.islice(_items(dataset), _STREAM_SAMPLE if is_endless else None)
    measured = (sum(len(example["input_ids"]) for example in sides.values()) for sides in items)
    known = DatasetInfo(dataset).lengths
    lengths = sorted(map(int, measured if known is None else known))
    marks = {"shortest": 0, "median": 0.5, "90%": 0.9, "99%": 0.99, "longest": 1}
    shown = (f"{name} {lengths[round(share * (len(lengths) - 1))]:,}" for name, share in marks.items() if lengths)
    both = "" if unit in ("examples", "prompts") else ", with a pair's two sides added up"
    return f"tokens in each of {'the first ' * is_endless}{len(lengths):,} {unit}{both}: {', '.join(shown)}"


def _marked(input_ids: list[int], labels: list[int], tokenizer: Any) -> str:
    pieces = []
    for is_taught, pairs in itertools.groupby(
        zip(input_ids, labels, strict=True), lambda pair: pair[1] != _IGNORE_INDEX
    ):
        tokens = [token for token, _ in pairs]
        text = tokenizer.decode(tokens) if tokenizer else str(tokens)
        pieces.append(f"⟦{text}⟧" if is_taught else text)
    return "".join(pieces)
