"""What the readers of all formats have in common."""

from collections.abc import Mapping
from typing import Any, Protocol

from recipe_components.storage.tensor_files import StoredTensor
from recipe_engine import OptionError

Settings = Mapping[str, Any]
Tensors = dict[str, StoredTensor]

_OTHER_FORMATS = "Name the full-precision model, or one in bitsandbytes, FP8, MXFP4, compressed-tensors or GGUF."


class Format(Protocol):
    """A reader is made from a `quantization_config` and a model's type. It refuses settings that it cannot follow.

    Attributes:
        name: What messages call it.
    """

    name: str

    def take(self, tensors: Tensors) -> Tensors:
        """Remove the codes and all that goes with them from `tensors`, and return the weights that they make."""


def refusal(what: str, remedy: str = _OTHER_FORMATS) -> OptionError:
    return OptionError("pretrained_model_name_or_path", f"is {what}. {remedy}")


def damaged(fault: str) -> OptionError:
    return refusal(f"a quantized model in which {fault}", "Download or copy it again, or quantize it anew.")


def taken(tensors: Tensors, key: str, count: int | None = None) -> StoredTensor:
    """Remove a tensor that must be there. Kernels trust the sizes that they are given, so `count` is checked here."""
    if key not in tensors:
        raise damaged(f"{key} is missing")
    if count is not None and tensors[key].numel() != count:
        raise damaged(f"{key} has {tensors[key].numel():,} values and not {count:,}")
    return tensors.pop(key)


def stems(tensors: Tensors, ending: str) -> list[str]:
    return [key.removesuffix(ending) for key in tensors if key.endswith(ending)]


def drop_activation_scales(tensors: Tensors) -> None:
    """Activations and the KV cache are not quantized in training, so their scales have no use."""
    owners = (".input", ".output", ".q", ".k", ".v", ".kv", ".activation", "_activation")
    endings = tuple(f"{owner}_{kind}" for owner in owners for kind in ("scale", "zero_point"))
    for key in [key for key in tensors if key.endswith(endings)]:
        del tensors[key]
