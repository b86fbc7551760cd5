"""A model's weights under llama.cpp's names and in its order of rows, in a form that can also be undone."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import gguf
import torch
from torch import Tensor

from recipe_components.building.built_model import NamedWeights
from recipe_components.export.gguf.families import FAMILIES, head_size
from recipe_components.storage.tensor_files import StoredTensor, on_demand, whole

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
_OF_IMAGES = re.compile(r"\.(vision_tower|multi_modal_projector)\.")


class UnknownWeight(Exception):
    """llama.cpp has no place for one of the model's weights."""


@dataclass(frozen=True, eq=False)
class Part:
    """What a tensor of the file holds of the model's weight `source`.

    Attributes:
        rows: The rows that it takes of each matrix, in their order. By default, all as they are.
        shift: What is added to each value.
    """

    source: str
    source_shape: tuple[int, ...]
    rows: Tensor | None = None
    shift: float = 0

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.source_shape)
        if self.rows is not None:
            shape[self._axis] = len(self.rows)
        return tuple(shape[1:] if shape[0] == 1 else shape)  # llama.cpp takes a single row as a vector.

    def of(self, weights: NamedWeights) -> Tensor | StoredTensor:
        value = weights[self.source]
        if self.rows is None and not self.shift and tuple(value.shape) == self.shape:
            return value
        return on_demand(partial(self._made, value), torch.float32, self.shape)

    def _made(self, value: Tensor | StoredTensor) -> Tensor:
        taken = whole(value) if self.rows is None else whole(value).cpu().index_select(self._axis, self.rows)
        return (taken.float() + self.shift).view(self.shape) if self.shift else taken.reshape(self.shape)

    def put_back(self, value: Tensor, weight: Tensor) -> None:
        if self.rows is None:
            weight.copy_(value.view_as(weight)).sub_(self.shift)
        else:
            weight.index_copy_(self._axis, self.rows, value.to(weight.dtype))

    @property
    def _axis(self) -> int:
        return max(len(self.source_shape) - 2, 0)


def parts_of(weights: NamedWeights, config: Any) -> dict[str, Part]:
    """Return the tensors of a model's file, by their names there."""
    family = FAMILIES[config.model_type]
    (kind,) = (kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == family.architecture)
    names, parts = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    for source, value in weights.items():
        for name, part in () if _OF_IMAGES.search(source) else _parts_of(source, tuple(value.shape), config):
            known = names.get_name(name.replace(".language_model.", "."), (".weight", ".bias"))
            if not (known := HEAD if name == "lm_head.weight" else known):
                raise UnknownWeight(f"llama.cpp has no place for its {source}")
            parts[known] = part
    if weights[parts[HEAD].source] is weights[parts[EMBEDDING].source]:
        return parts if family.needs_head else {name: part for name, part in parts.items() if name != HEAD}
    if family.architecture in ("gemma", "gemma2"):
        raise UnknownWeight("its head is not tied to its embedding")
    return parts


def _parts_of(source: str, shape: Sequence[int], config: Any) -> Iterator[tuple[str, Part]]:
    family, shape = FAMILIES[config.model_type], tuple(shape)
    if source.endswith("experts.gate_up_proj"):
        for half, rows in zip(("gate", "up"), torch.arange(shape[1]).chunk(2), strict=True):
            yield f"{source.replace('gate_up', half)}.weight", Part(source, shape, rows)
    elif source.endswith("experts.down_proj"):
        yield f"{source}.weight", Part(source, shape)
    elif family.interleaves and re.search(r"\.[qk]_proj\.", source):
        yield source, Part(source, shape, torch.arange(shape[0]).view(-1, 2, head_size(config) // 2).mT.flatten())
    else:
        yield source, Part(source, shape, shift=1 if family.is_gemma and source.endswith("norm.weight") else 0)


def adapter_tensors(layers: Mapping[str, Any], parts: Mapping[str, Part], alpha: float) -> NamedWeights:
    """Return the two factors of each of peft's layers, which are given by the name of the weight that they adapt."""
    tensors: NamedWeights = {}
    for name, part in parts.items():
        if layer := layers.get(part.source):
            down, up = (factor["default"].weight.detach().float().cpu() for factor in (layer.lora_A, layer.lora_B))
            # llama.cpp scales by alpha / rank, with one alpha for the file. Any other scale goes into the weights.
            up = up * (layer.scaling["default"] / (alpha / len(down)))
            tensors |= {f"{name}.lora_a": down, f"{name}.lora_b": up if part.rows is None else up[part.rows]}
    return tensors
