"""A quantized safetensors checkpoint, seen as the unquantized one that it stands for."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from recipe_components.formats.bnb import Bitsandbytes
from recipe_components.formats.compressed import CompressedTensors
from recipe_components.formats.format import Format, Settings, damaged, refusal
from recipe_components.formats.fp8 import FP8
from recipe_components.formats.mxfp4 import MXFP4
from recipe_components.storage.tensor_files import StoredTensor

_FORMATS: dict[str, Callable[[Settings, str], Format]] = {
    "bitsandbytes": Bitsandbytes,
    "compressed-tensors": CompressedTensors,
    "fp8": FP8,
    "mxfp4": MXFP4,
}
_ONLY_BESIDE_CODES = (".absmax", ".SCB", "_scale_inv", ".weight_scale", ".weight_packed", "_proj_scales")


def quantization_of(document: Mapping[str, Any]) -> str | None:
    """Name the quantization that a config.json declares. One that cannot be read is refused."""
    found = _format_of(document)
    return found.name if found else None


def dequantized_view(tensors: Mapping[str, StoredTensor], document: Mapping[str, Any]) -> dict[str, StoredTensor]:
    """Return a checkpoint's tensors with the keys and shapes that they had before it was quantized.

    Args:
        document: The checkpoint's config.json.
    """
    rest, found = dict(tensors), _format_of(document)
    if not found:
        for key in rest:
            if _is_codes(key, rest[key]) and {f"{key}_scale", f"{key}_scale_inv"} & rest.keys():
                raise refusal(f"quantized, as {key} shows, but its config.json has no quantization_config to say how")
        return rest
    packed = found.take(rest)
    for key, tensor in rest.items():
        if _is_codes(key, tensor):
            raise damaged(f"the scales of {key} are missing")
        if key.endswith(_ONLY_BESIDE_CODES):
            raise damaged(f"a tensor that goes with {key} is missing")
    return rest | packed


def _is_codes(key: str, tensor: StoredTensor) -> bool:
    is_narrow = tensor.dtype.itemsize == 1 and tensor.dtype is not torch.bool
    return is_narrow and key.endswith((".weight", "_proj"))


def _format_of(document: Mapping[str, Any]) -> Format | None:
    text = document.get("text_config") or {}
    # Early releases of compressed-tensors used the last of these keys.
    places = document.get("quantization_config"), text.get("quantization_config"), document.get("compression_config")
    if not (settings := next(filter(None, places), None)):
        return None
    if not isinstance(settings, Mapping):
        raise damaged("the quantization_config of config.json is not a mapping")
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")  # Older files name no method.
    method = str(
        settings.get("quant_method") or ("bitsandbytes" if is_bitsandbytes else "a method that it does not name")
    )
    if method not in _FORMATS:
        raise refusal(f"quantized with {method}, which cannot be read here")
    return _FORMATS[method](settings, document.get("model_type", ""))
