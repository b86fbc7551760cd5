"""A model's files, from a folder or from the Hugging Face hub."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from recipe_engine import OptionError
from recipe_engine.errors import first_line

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@contextmanager
def hub_errors(option: str, name: str) -> Iterator[None]:
    """Report a failure to fetch or read `name` as a refusal of the option that named it."""
    try:
        yield
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            remedy = "If you trust its authors, set trust_remote_code: true."
            raise OptionError(option, f"names {name}, which needs to run code of its own. {remedy}") from error
        remedy = (
            "" if Path(name).is_dir() else " It is no folder here. Check the name, the network and `hf auth login`."
        )
        raise OptionError(option, f"names {name}, which cannot be loaded: {first_line(error)}.{remedy}") from error


def fetch(name: str, filename: str, hub_options: Mapping[str, Any]) -> Path | None:
    from transformers.utils import cached_file

    options = {key: value for key, value in hub_options.items() if key != "trust_remote_code"}
    found = cached_file(name, filename, _raise_exceptions_for_missing_entries=False, **options)
    return Path(found) if found else None


def weight_files(name: str, hub_options: Mapping[str, Any], filenames: Sequence[str] = _WEIGHT_FILES) -> list[Path]:
    for filename in filenames:
        if single := fetch(name, filename, hub_options):
            return [single]
        if index := fetch(name, f"{filename}.index.json", hub_options):
            names = sorted(set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()))
            shards = {shard: fetch(name, shard, hub_options) for shard in names}
            if lost := [shard for shard, path in shards.items() if path is None]:
                raise FileNotFoundError(f"it lacks {', '.join(lost)}")
            return [path for path in shards.values() if path]
    raise FileNotFoundError(f"it has no {' or '.join(filenames)}")
