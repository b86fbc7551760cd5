"""A recipe file: read, merged, interpolated and checked. What passes must read back the same once it is saved."""

import os
import re
from pathlib import Path

from recipe_engine import RecipeError, load_recipe
from recipe_engine.config.targets import Importer
from recipe_engine.config.writer import to_yaml

WORDS = [
    *b"_base_ _target_ _partial_ ${ } \\${ ${oc.env:A,b} ${..lr} ${optimizer} ${oc.select:a,b} ${oc.decode:".split(),
    *b"&a *a <<: !!str ??? null 1e-3 .inf | > --- password: auth: ://a:b@c ?sig= callbacks: models: loggers:".split(),
    *b"swap: peft: seed: device: output_dir: import_paths: distributed: checkpoint: validation_dataset:".split(),
]
_HEAD = "model: {pretrained_model_name_or_path: a/b}\ndataset: {path: rows.jsonl}\n"
_SEEDS = [
    "optimizer: &o\n  lr: 1e-3\n  betas: [0.9, '${optimizer.lr}']\nlr_scheduler: {lr_warmup_ratio: 0.1}\nswap: true\n",
    "optimizer: {}\ncheckpoint:\n  remote: s3://a:b/c@d/e?sig=f\n  remote_options: {auth: [a, '007'], x: [{y: no}]}\n",
    "optimizer: {}\ncheckpoint: {remote: a, remote_options: {a: &x [1, b], b: *x, c: '${.a}', d: 'x\\${y}'}}\n",
    "optimizer: {}\nmodels: {t: {config: a/b, swap: {memory: 1GiB}}}\nstep_scheduler: {val_batch_size: {a: 1}}\n",
    "recipe: TrainFinetuneRecipeForNextTokenPrediction\noptimizer: {_target_: torch.optim.Adam, lr: 1e-5}\n",
]
_resolve = Importer.resolve


def _resolve_known(self: Importer, name: str) -> object:
    """A recipe runs the code that it names, so a mutated name must not reach any module of this machine."""
    if not re.fullmatch(r"(recipe_components\.[a-z]+|recipe_engine|torch\.optim)\.\w+", name):
        raise RecipeError(f"{name} is not imported while fuzzing.")
    return _resolve(self, name)


Importer.resolve = _resolve_known


def seeds() -> list[bytes]:
    return [(_HEAD + text).encode() for text in _SEEDS]


def read(data: bytes, folder: Path) -> None:
    (path := folder / "typed.yaml").write_bytes(data)
    first = load_recipe(path)
    path.write_text(saved := to_yaml(first), encoding="utf-8")
    # No variable can hold a null, or half a character.
    if not all(secret.replace("\n", "").isprintable() for secret in first.secrets):
        return
    os.environ.update({variable: secret for secret, variable in first.secrets.items()})
    try:
        second = load_recipe(path)
    except RecipeError as error:
        raise AssertionError(f"the saved recipe is refused:\n{saved}") from error
    finally:
        for variable in first.secrets.values():
            del os.environ[variable]
    before, after = ({path: spec.target_name for path, spec in own.all_specs.items()} for own in (first, second))
    assert before == after and to_yaml(second) == saved, saved
