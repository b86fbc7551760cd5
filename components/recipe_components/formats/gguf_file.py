"""A GGUF file, seen as the Hugging Face checkpoint that it was converted from."""

import re
from pathlib import Path
from typing import Any

from recipe_components.formats.format import refusal
from recipe_components.formats.gguf_config import config_of
from recipe_components.formats.gguf_header import AGAIN, Metadata, read_header
from recipe_components.formats.gguf_tensors import checkpoint_tensors
from recipe_components.formats.gguf_tokenizer import tokenizer_of


class GGUFFile:
    """Opening it reads the header alone. Of a model that is split into several files, any one may be named.

    Attributes:
        paths: All of the model's files.
        config: What its config.json would hold.
        tensors: By their keys in a checkpoint. Quantized matrices stay packed.
    """

    def __init__(self, path: Path | str) -> None:
        path = Path(path)
        metadata, entries = read_header(path)
        self.paths = _parts(path, metadata)
        for part in (part for part in self.paths if part != path):
            own, more = read_header(part)
            metadata, entries = own if part == self.paths[0] else metadata, entries | more
        if metadata.get("split.tensors.count", len(entries)) != len(entries):
            raise refusal(f"a split GGUF model whose files, such as {path}, do not belong together", AGAIN)
        if metadata.get("general.type") == "adapter":
            raise refusal("a LoRA adapter in GGUF, and not a model", "Name the GGUF file of its base.")
        if metadata.get("general.type") == "mmproj" or metadata.get("general.architecture") == "clip":
            raise refusal("an mmproj file, which holds no language model", "Name the GGUF file that it goes with.")
        self.config = config_of(metadata, entries)
        self.tensors = checkpoint_tensors(entries, self.config)

    def tokenizer(self) -> Any:
        """Make the file's tokenizer. The vocabulary is read again, since it is too large to keep for no use."""
        return tokenizer_of(read_header(self.paths[0])[0])


def _parts(path: Path, metadata: Metadata) -> list[Path]:
    if (count := metadata.get("split.count", 0)) <= 1:
        return [path]
    if not (found := re.fullmatch(rf"(.*)-\d{{5}}-of-{count:05}\.gguf", path.name)):
        remedy = f"Give the parts their names again, such as model-00001-of-{count:05}.gguf."
        raise refusal(
            f"one of {count} parts of a GGUF model, but its name {path.name} does not lead to the others", remedy
        )
    return [path.with_name(f"{found[1]}-{number:05}-of-{count:05}.gguf") for number in range(1, count + 1)]
