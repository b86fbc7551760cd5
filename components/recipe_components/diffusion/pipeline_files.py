"""The parts of a pipeline in diffusers' layout, on the hub or in a folder."""

import inspect
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from recipe_components.models.hub import fetch, hub_errors, shard_files, weight_files
from recipe_components.models.pretrained import OWN_KERNELS
from recipe_engine import OptionError
from recipe_engine.errors import suggest
from recipe_engine.extras import import_extra

NAME = "pretrained_model_name_or_path"
_WEIGHT_FILES = ("diffusion_pytorch_model.safetensors", "model.safetensors")
_VARIANTS = ("fp16", "bf16")


def library(name: str = "diffusers") -> Any:
    return import_extra(name, "diffusion")


def defaults_of(kind: type) -> dict[str, Any]:
    parameters = inspect.signature(kind).parameters.values()
    return {item.name: item.default for item in parameters if item.default is not item.empty}


class PipelineFiles:
    """Nothing is downloaded until it is needed.

    Args:
        elsewhere: For some parts, a repository or a folder that holds that part alone.
        blamed: Lays a refusal to the model's options, though it may be a data set that is reading the files.
    """

    def __init__(
        self,
        name: str,
        revision: str | None,
        cache_dir: Path | None,
        elsewhere: Mapping[str, str],
        blamed: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.blamed = blamed
        self.name, self.revision, self.cache_dir, self.elsewhere = name, revision, cache_dir, elsewhere
        for part in elsewhere.keys() - self.parts:
            raise OptionError(f"components.{part}", f"is no part of {name}.{suggest(part, self.parts)}")

    @cached_property
    def index(self) -> dict[str, Any]:
        return self.document("", "model_index.json")

    @property
    def parts(self) -> list[str]:
        return [part for part, entry in self.index.items() if isinstance(entry, list) and all(entry)]

    def place(self, part: str) -> tuple[str, dict[str, Any]]:
        """The name and the options that `from_pretrained` takes for it."""
        if part in self.elsewhere:
            return self.elsewhere[part], {"cache_dir": self.cache_dir}
        return self.name, {"revision": self.revision, "cache_dir": self.cache_dir, "subfolder": part}

    @contextmanager
    def errors(self, part: str) -> Iterator[None]:
        name, options = self.place(part)
        label = f"{name}/{part}" if options.get("subfolder") and Path(name).is_dir() else name
        with self.blamed(), hub_errors(f"components.{part}" if part in self.elsewhere else NAME, label):
            yield

    def file(self, part: str, filename: str) -> Path | None:
        name, options = self.place(part)
        with self.errors(part):
            return fetch(name, filename, options)

    def document(self, part: str, filename: str = "config.json") -> dict[str, Any]:
        with self.errors(part):
            if not (path := self.file(part, filename)):
                raise FileNotFoundError(f"it has no {Path(part, filename)}, as a pipeline in diffusers' layout has")
            return json.loads(path.read_text(encoding="utf-8"))

    def weights(self, part: str) -> list[Path]:
        (variant, entry), (name, options) = self._variant(part), self.place(part)
        with self.errors(part):
            if not (variant and entry):
                return weight_files(name, options, _WEIGHT_FILES)
            return shard_files(name, entry, options) if entry.suffix == ".json" else [entry]

    def _variant(self, part: str) -> tuple[str | None, Path | None]:
        """The first that is there, with its one file or its index. The weights with a plain name come first."""
        for variant in (None, *_VARIANTS):
            for usual in (Path(name + ending) for name in _WEIGHT_FILES for ending in ("", ".index.json")):
                if entry := self.file(part, f"{usual.stem}.{variant}{usual.suffix}" if variant else usual.name):
                    return variant, entry
        return None, None

    def kind(self, part: str) -> Any:
        source, name = self.index[part] if part in self.parts else ("", "")
        if source not in ("diffusers", "transformers") or not hasattr(library(source), name):
            with self.blamed():
                raise OptionError(NAME, f"names {self.name}, whose {part} is not a class of diffusers or transformers.")
        return getattr(library(source), name)

    def settings(self, part: str, filename: str = "config.json") -> dict[str, Any]:
        """Read the settings of one of diffusers' parts, with the defaults of those that its file leaves out."""
        return defaults_of(self.kind(part)) | self.document(part, filename)

    def load(self, part: str, **more: Any) -> Any:
        name, options = self.place(part)
        if part.startswith("tokenizer"):
            kind = library("transformers").AutoTokenizer
        else:
            kind, options["variant"] = self.kind(part), self._variant(part)[0]
            options |= OWN_KERNELS if self.index[part][0] == "transformers" else {}
        with self.errors(part):
            return kind.from_pretrained(name, **options, **more)
