"""Takes each causal language model type of transformers, and each wrapper around one, from training to a merge.

A tiny checkpoint gets the default LoRA. Stock peft, on the checkpoint's own class and one example at a time, must then
give the run's loss, and the gradients of a further step of two micro-batches under swap. The merge must have all of the
base's tensors, and peft's logits.
"""

import argparse
import json
import logging
import multiprocessing
import signal
import tempfile
import warnings
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from tiny_models import logits_of, model_types, own_class, save_tiny

import recipe_engine
from recipe_components.checkpoint import export_checkpoint
from recipe_engine import BaseRecipe, Callback, RecipeError
from recipe_engine.errors import first_line

ROWS = [
    {"question": f"What is {n} times {n * 7}?", "answer": f"It is {n * n * 7}" + "!" * (n * 5 % 13)} for n in (1, 2, 40)
]
_TOLERANCE, _SECONDS, _ADAPTER = 1e-3, 300, "model/adapter_model.safetensors"


class Verdict(NamedTuple):
    """The outcome is right, refused, wrong, or "not run" if stock transformers cannot run the tiny model."""

    outcome: str
    reason: str = ""


class Witness(Callback):
    """Keeps the examples, the last step's gradients, and whether its micro-batches went through a block together."""

    def after_backward(self, run: BaseRecipe) -> None:
        examples: Any = run.dataloader
        gradients = {name: own.grad for name, own in run.model.named_parameters() if own.grad is not None}
        executor: Any = run.executor
        seen = [examples.dataset[at] for at in range(len(ROWS))], gradients, executor.grouping.size(True) > 1
        torch.save(seen, run.output_dir / "seen.pt")


def judge(model_type: str, folder: Path, base: Path | None = None) -> Verdict:
    """Judge a model type in an empty folder. `base` is a tiny checkpoint of it, if there is one already."""
    try:
        if base is None:
            save_tiny(model_type, base := folder / "base")
    except Exception as error:
        return Verdict("not run", first_line(error))
    try:
        went_together = check(own_class(model_type), base, folder)
    except RecipeError as error:
        is_false = "see the later ones" in str(error) and not _looks_ahead(own_class(model_type).from_pretrained(base))
        return Verdict(
            "wrong" if is_false or "adapter_path" in str(error) else "refused", str(error).partition(": ")[2]
        )
    except Exception as error:
        return Verdict("wrong", f"{type(error).__name__}: {first_line(error)}")
    return Verdict("right", "" if went_together else "Under swap, its micro-batches go one at a time.")


def check(kind: Any, base: Path, folder: Path) -> bool:
    """Raise if anything is wrong, and tell whether the swapped step's micro-batches went together."""
    first = _train(base, folder / "first", {"peft": {"rank": 4}})
    second = _train(base, folder / "second", {"peft": {"adapter_path": str(first / "model")}, "swap": {"prefetch": 1}})
    examples, gradients, went_together = torch.load(second / "seen.pt")
    model, tokens = kind.from_pretrained(base), torch.tensor([examples[-1]["input_ids"]])
    before = logits_of(model, tokens).detach()
    model = PeftModel.from_pretrained(model, first / "model", is_trainable=True).eval()
    counts = len(get_peft_model_state_dict(model, save_embedding_layers=False)), len(load_file(first / _ADAPTER))
    assert counts[0] == counts[1], "peft adapts other layers"

    loss = _loss(model, examples)
    own = json.loads((first / "validation.jsonl").read_text().splitlines()[-1])["val_loss"]
    assert abs(own - loss.item()) < _TOLERANCE / 10 * own, f"the run's loss is {own}, and peft's is {loss.item()}"
    loss.backward()
    _compare_gradients(gradients, model.get_base_model())

    adapted = logits_of(model, tokens).detach()
    assert not _is_close(adapted, before), "the adapter does nothing"
    export_checkpoint(first, folder / "merged", merge=True)
    ours, theirs = (load_file(path / "model.safetensors").keys() for path in (folder / "merged", base))
    assert ours >= theirs, f"the merge lacks {sorted(theirs - ours)[:2]}"
    assert _is_close(logits_of(kind.from_pretrained(folder / "merged"), tokens), adapted), "the merge has other logits"
    return went_together


def _looks_ahead(model: Any) -> bool:
    first, second = logits_of(model, torch.tensor([[4, 6, 5, 7, 3], [4, 6, 8, 9, 8]]))[:, :2].detach()
    return not _is_close(first, second)


def _train(base: Path, folder: Path, settings: dict[str, Any]) -> Path:
    (rows := folder.with_name("rows.jsonl")).write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    steps = {"local_batch_size": 2, "max_steps": 1} if "swap" in settings else {"local_batch_size": 3, "max_steps": 2}
    recipe = {
        "device": "cpu",
        "output_dir": str(folder),
        "model": {"pretrained_model_name_or_path": str(base)},
        "tokenizer": {"_target_": "recipe_components.models.ByteTokenizer"},
        "dataset": {"path": str(rows)},
        "validation_dataset": {"path": str(rows)},
        "optimizer": {"lr": 0.01},
        "step_scheduler": {"global_batch_size": 3, **steps},
        "loggers": {"console": None},
        "callbacks": {"witness": {"_target_": f"{__name__}.Witness"}},
    }
    (path := folder.with_suffix(".yaml")).write_text(json.dumps(recipe | settings))
    return recipe_engine.run(path).output_dir


def _loss(model: Any, examples: list[dict[str, list[int]]]) -> torch.Tensor:
    logits = torch.cat([logits_of(model, torch.tensor([own["input_ids"]]))[0, :-1] for own in examples])
    return F.cross_entropy(logits, torch.tensor([label for own in examples for label in own["labels"][1:]]))


def _compare_gradients(ours: dict[str, torch.Tensor], model: Any) -> None:
    trained = {name: own for name, own in model.named_parameters() if own.requires_grad}
    stock = {name: torch.zeros_like(own) if own.grad is None else own.grad for name, own in trained.items()}
    floor = _TOLERANCE * max(float(own.norm()) for own in stock.values())
    for name, expected in stock.items():
        gap = (ours.get(name, torch.zeros_like(expected)) - expected).norm()
        assert gap <= _TOLERANCE * max(float(expected.norm()), floor), f"under swap, {name} has another gradient"
    for path, module in model.named_modules():
        if type(module).__name__.endswith("Experts") and "vis" not in path and "audio" not in path:
            stacks = sum(own.ndim == 3 for own in module.parameters(recurse=False))
            assert path.count(".base_layer") == stacks, f"not all of {path} is adapted"


def _is_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    is_used = expected.abs() < 1e9  # Some models rule tokens out with the lowest number that there is.
    return bool((found - expected)[is_used].norm() <= _TOLERANCE / 10 * expected[is_used].norm())


def _judged_alone(bases: Path | None, model_type: str) -> Verdict:
    def give_up(*arguments: Any) -> None:
        raise TimeoutError("it did not end")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_SECONDS)
    with tempfile.TemporaryDirectory() as folder:
        return judge(model_type, Path(folder), bases / model_type if bases and (bases / model_type).is_dir() else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="by default, all")
    parser.add_argument("--bases", type=Path, help="a folder with tiny checkpoints under their types' names")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:  # So that no process need import anything again.
        judge("llama", Path(folder))
    found, types = defaultdict(list), arguments.types or model_types()
    # A process for each, since a model whose settings were shrunk blindly may take any memory.
    with multiprocessing.get_context("fork").Pool(maxtasksperchild=1) as pool:
        for name, verdict in zip(types, pool.imap(partial(_judged_alone, arguments.bases), types), strict=True):
            found[verdict.outcome].append(name)
            print(f"{name}: {verdict.outcome}. {verdict.reason}", flush=True)
    counts = Counter({outcome: len(types) for outcome, types in found.items()})
    print(f"\n{counts['right']} of the {counts.total() - counts['not run']} that stock transformers runs are right.")
    for outcome, types in found.items():
        print(f"| {outcome} | {len(types)} | {', '.join(types)} |")


if __name__ == "__main__":
    main()
