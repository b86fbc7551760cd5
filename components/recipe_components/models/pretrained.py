"""A pretrained model as it was found, and how a run's config differs from its own."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Document = dict[str, Any]

# For `from_pretrained`, which would otherwise fetch kernels from the hub and run them in place of the model's layers.
OWN_KERNELS = {"use_kernels": False}
# These say how a model was loaded or saved, and nothing of what it computes.
_INCIDENTAL = ("_name_or_path", "transformers_version", "dtype", "torch_dtype", "architectures", "use_cache")


@dataclass(frozen=True)
class Pretrained:
    """It is read when the model is built, since the files may be gone by the time that a result is written.

    Attributes:
        folder: The model's folder, or its snapshot in the hub's cache. A GGUF file has none.
        document: Its config.json, as it would be without quantization.
        config: What transformers makes of that, with none of the recipe's changes.
        quantization: The format of its weights, if they are quantized.
    """

    folder: Path | None
    document: Document
    config: Any
    quantization: str | None = None

    def changes_in(self, config: Any) -> Document:
        """Return the settings that a config has otherwise. It may be that of the language model alone."""
        own = self.config if type(config) is type(self.config) else self.config.get_text_config()
        return differences(settings_of(own), settings_of(config))


def read_json(path: Path) -> Document:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def settings_of(config: Any) -> Document:
    """Return every setting of a config, defaults too, in the form that JSON gives them."""
    return _essential(json.loads(json.dumps(config.to_dict(), default=str)))


def _essential(document: Document) -> Document:
    kept = {key: value for key, value in document.items() if key not in _INCIDENTAL}
    return {key: _essential(value) if is_part(value) else value for key, value in kept.items()}


def without_vocabulary(changes: Document) -> tuple[Document, int | None]:
    """Take out the size of the vocabulary. A base is loaded with its own, and is resized afterwards."""
    resized = ("vocab_size", "vocab_size_per_layer_input") if "vocab_size" in changes else ()
    rest = {key: value for key, value in changes.items() if key not in resized}
    if "text_config" not in rest:
        return rest, changes.get("vocab_size")
    text, size = without_vocabulary(rest.pop("text_config"))
    return rest | ({"text_config": text} if text else {}), size


def is_part(value: object) -> bool:
    return isinstance(value, dict) and "model_type" in value


def differences(before: Document, after: Document) -> Document:
    """Return the settings of `after` that `before` has otherwise. Of a part, such as `text_config`, only those."""
    changed = {key: value for key, value in after.items() if key not in before or before[key] != value}
    return {
        key: differences(before[key], value) if is_part(value) and is_part(before.get(key)) else value
        for key, value in changed.items()
    }
