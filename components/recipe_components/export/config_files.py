"""A model's config as JSON that transformers 4 and 5, vLLM, llama.cpp's converter and Ollama all read alike."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from recipe_components.models.info import token_list
from recipe_components.models.pretrained import Document, is_part

# The types that had RoPE settings for two kinds of layer before transformers 5.
_OLDER_BY_LAYER = ("gemma3_text", "gemma3n_text", "olmo3", "modernbert", "modernbert-decoder")


def write_json(document: Mapping[str, Any], path: Path) -> None:
    path.write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def config_document(config: Any, start: Document, changes: Document, dtype: str) -> Document:
    """Return a config.json, such as the base's own, with the run's changes."""
    document = deepcopy(start)
    document.pop("_name_or_path", None)
    _update(document, config, changes, is_new=not str(document.get("transformers_version")).startswith("4."))
    _set_dtype(document, dtype, everywhere=True)
    return document


def _update(document: Document, config: Any, changes: Document, is_new: bool) -> None:
    """Put the changes in, and spell whatever transformers 5 has renamed in the older way too."""
    parts = {key: part for key in config.sub_configs if (part := getattr(config, key, None)) is not None}
    for key, part in parts.items():
        if key in document or key in changes:
            _update(document.setdefault(key, {}), part, changes.get(key, {}), is_new)
    document |= {key: value for key, value in changes.items() if key not in parts}
    if "rope_parameters" in document:
        document |= older_rope(config)
    for alias, name in config.attribute_map.items():
        if name in document and (alias in document or (is_new and "experts" in alias)):
            document[alias] = document[name]


def older_rope(config: Any) -> Document:
    """Return RoPE's settings as transformers 4 and Ollama read them. They know nothing of `rope_parameters`."""
    rope = deepcopy(getattr(config, "rope_parameters", None) or {})
    if (
        "rope_theta" not in rope and config.model_type not in _OLDER_BY_LAYER
    ):  # Its reader would take them for all layers'.
        return {}
    local, rope = rope.get("sliding_attention") or {}, rope.get("full_attention", rope)
    if "rope_theta" not in (rope or {}):
        return {}
    older = {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    rope["type"] = rope.get("rope_type", "default")
    if config.model_type == "phi3":  # Its validator there refuses any other key.
        rope = {key: rope[key] for key in ("type", "short_factor", "long_factor") if key in rope}
    older["rope_scaling"] = None if rope["type"] == "default" and "mrope_section" not in rope else rope
    return older | ({"rope_local_base_freq": local["rope_theta"]} if "rope_theta" in local else {})


def _set_dtype(document: Document, dtype: str, everywhere: bool = False) -> None:
    document |= {key: dtype for key in ("dtype", "torch_dtype") if everywhere or key in document}
    for part in filter(is_part, document.values()):
        _set_dtype(part, dtype)


def with_stop_tokens(own: int | Sequence[int] | None, further: Sequence[int]) -> int | list[int] | None:
    ends = token_list(own)
    added = [token for token in further if token not in ends]
    return ends + added if added or not isinstance(own, int | None) else own
