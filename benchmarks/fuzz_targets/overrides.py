"""The command line's words, cut into overrides and merged into a recipe."""

from pathlib import Path

from recipe_engine.bundled import find_recipe
from recipe_engine.cli.arguments import split_overrides
from recipe_engine.config.layers import merge_layers
from recipe_engine.config.reader import read_value
from recipe_engine.config.tree import Findings

WORDS = [b"--", b"=", b"\0", b"null", b"true", b"${", b"optimizer.betas.", b"_target_", b"{", b"[", b"&a ", b"*a"]


def seeds() -> list[bytes]:
    return [b"--optimizer.betas\0[0.9, 0.95]\0optimizer.betas.1=0.5", b"--swap\0null\0peft={rank: 4}\0--a.b='x # y'"]


def read(data: bytes, folder: Path) -> None:
    words = data.decode(errors="surrogateescape").split("\0")
    findings = Findings()
    _, typed = split_overrides(words, ["--json"])
    overrides = [(key.removeprefix("--"), read_value(text, key, findings)) for key, text in typed if text is not None]
    (path := folder / "recipe.yaml").write_text("optimizer: {lr: 1, betas: [0.9, 0.95]}\nswap: {}\nseed: 1")
    merge_layers(find_recipe(path), overrides, findings)
