"""A stranger's checkpoint: the input is its manifest, a saved state and its recipe in turn."""

import json
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path

import torch

from recipe_components.checkpoint.encoding import Encoded, read_shared_state
from recipe_components.checkpoint.manifest import find_damage
from recipe_engine import RecipeError, load_recipe
from recipe_engine.config.changes import changes_since
from recipe_engine.config.writer import to_yaml

_TAGS = ("tensor", "shard", "array", "bytes", "dtype", "path", "dict", "counter", "deque", "tuple", "set")
WORDS = [
    *(f'{{"{kind}": '.encode() for kind in _TAGS),
    *b'"a" "files" "format_version" [[ ]] null 1e999 -1 models: callbacks: _target_: swap: output_dir:'.split(),
]
_STATE = Encoded({"a": torch.ones(2, 2), "b": {1: (b"x", {2}), "c": deque([Counter("a")], 3), "d": torch.bfloat16}})
_RECIPE = load_recipe("smoke/lora_swap")


def seeds() -> list[bytes]:
    manifest = {"format_version": 1, "step": 1, "files": {"model.json": {"size": 1, "sha256": "0"}}}
    texts = [_STATE.text, '{"a": {"shard": ["a", [2, 2], [0, 0]]}}', json.dumps(manifest), "swap: {_target_: a}"]
    return [text.encode() for text in (*texts, to_yaml(_RECIPE))]


def read(data: bytes, folder: Path) -> None:
    if not (folder / "model.safetensors").exists():
        _STATE.write(folder / "model")
    for name in ("manifest.json", "model.json", "recipe.yaml"):
        (folder / name).write_bytes(data)
    with suppress(RecipeError):
        find_damage(folder)
    with suppress(RecipeError):
        read_shared_state(folder, "model")
    if not data.startswith(b"{"):  # The comparison is slow, and the other two are JSON.
        list(map(str, changes_since(folder / "recipe.yaml", _RECIPE)))
