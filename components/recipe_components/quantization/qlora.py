"""QLoRA: frozen weights that are held in four or eight bits, and unpacked for each use."""

import hashlib
import logging
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn

from recipe_components.models.heap import trim_heap
from recipe_components.models.names import matches
from recipe_components.models.placement import place, value_of
from recipe_components.models.weights import Weights
from recipe_components.quantization.layers import conflicts_of, layers_by_block
from recipe_components.quantization.packing import Packing
from recipe_components.storage.safetensors_files import index_safetensors, write_safetensors
from recipe_components.storage.tensor_files import StoredTensor, TensorFile, bytes_of
from recipe_components.traits import ADAPTER, COMPILED, QUANTIZED, SWAPPED
from recipe_engine import Mesh, OptionError, Recipe, RecipeError, Stage, Transform
from recipe_engine.config.traits import SPLIT_MODEL
from recipe_engine.extras import import_extra
from recipe_engine.files import sync
from recipe_engine.mesh import arithmetic_dtype

log = logging.getLogger(__name__)


class BitsAndBytes(Transform):
    """Quantize the linear layers of the blocks, a block at a time and once, into a cache. Training needs `peft`.

    Args:
        quant_type: `int8` has a scale for each row, and leaves the activations as they are.
        double_quant: Hold the scales of 4-bit weights in 8 bits.
        exclude_modules: Patterns for layers to leave as they are.
        cache_dir: By default, ~/.cache/recipe-run/quantized.
    """

    stage = Stage.QUANTIZE
    touches_weights = False
    provides = (QUANTIZED,)
    conflicts: ClassVar = conflicts_of(QUANTIZED) | {
        SPLIT_MODEL: "a packed weight cannot be cut. Use dp_replicate_size."
    }
    extra_by_module: ClassVar = {"bitsandbytes": "quantization"}
    free_on_resume = ("cache_dir",)

    def __init__(
        self,
        weights: Weights | None,
        mesh: Mesh,
        recipe: Recipe,
        quant_type: Literal["nf4", "fp4", "int8"] = "nf4",
        double_quant: bool = True,
        exclude_modules: list[str] | None = None,
        cache_dir: Path | None = None,
    ) -> None:
        self.library_version = import_extra("bitsandbytes", "quantization").__version__
        self.weights, self.mesh, self.exclude = weights, mesh, exclude_modules
        self.packing = Packing(quant_type, double_quant and quant_type != "int8")
        self.trained_whole = recipe.options_of(ADAPTER).get("modules_to_save") or ()
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "recipe-run" / "quantized"
        self.folder = (cache_dir or usual).expanduser()

    def apply(self, model: nn.Module) -> nn.Module:
        whole = sum(parameter.numel() for parameter in model.parameters())
        blocks = self._layers_in(model)
        count = nbytes = 0
        for layers, packed in zip(
            blocks, self.mesh.ranks.without_timeout(lambda: list(map(self._packed, blocks))), strict=True
        ):
            for name, layer in layers.items():
                model.set_submodule(name, QuantizedLinear(name, layer, self.packing, packed[name]))
                count, nbytes = count + layer.weight.numel(), nbytes + packed[name].nbytes
        log.info(
            f"quantization: {count / whole:.0%} of the weights are {self.packing.kind}, in {nbytes / 2**20:,.0f} MiB."
        )
        return model

    def dry_run(self, model: nn.Module) -> None:
        """Work out the bytes that each quantized weight would take."""
        weights: list[Any] = [layer.weight for layers in self._layers_in(model) for layer in layers.values()]
        self.packed_bytes: dict[Tensor, int] = {weight: self.packing.nbytes(*weight.shape) for weight in weights}

    def _layers_in(self, model: nn.Module) -> list[dict[str, nn.Linear]]:
        """Return the layers to be quantized, by block."""
        # A model may cast the inputs of those that it keeps wide to their weight's type, which would be bytes.
        spared = [*self.trained_whole, *(getattr(model, "_keep_in_fp32_modules", None) or ())]
        return [
            {name: layer for name, layer in layers.items() if not any(matches(own, name) for own in spared)}
            for layers in layers_by_block(model, self.exclude)
        ]

    def _packed(self, layers: Mapping[str, nn.Linear]) -> Mapping[str, Tensor | StoredTensor]:
        weights, device = self.weights, self.mesh.device
        if weights is None or not layers:
            return {name: self.packing.pack(layer.weight.detach().to(device)) for name, layer in layers.items()}
        sources = [(name, _identity(weights, f"{name}.weight")) for name in layers]
        key = repr((self.packing, self.library_version, sources))
        path = self.folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.safetensors"
        try:
            return index_safetensors(path)
        except RecipeError:  # It is not there yet, or is damaged.
            packed = {name: self.packing.pack(weights.read(f"{name}.weight").to(device)).cpu() for name in layers}
        # A name of its own, because other ranks or runs may be writing the same block.
        draft = path.with_name(f".{uuid.uuid4().hex}")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            write_safetensors(packed, draft)
            sync(draft)
            draft.replace(path)
        except OSError as error:
            raise OptionError("cache_dir", f"({self.folder}) cannot be written: {error}. Name another.") from error
        trim_heap()
        return index_safetensors(path)

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        if "optimizer" in recipe.specs and not recipe.provides(ADAPTER):
            yield OptionError("", "makes weights that cannot be trained. Add `peft`, or use `qat` to train them all.")
        elif recipe.options_of(ADAPTER).get("use_dora"):
            yield OptionError("", "packs the rows whose lengths DoRA needs. Remove peft.use_dora.")
        if recipe.provides(COMPILED):
            yield OptionError("", "has layers that are not made to be compiled. Use --compile null.")
        if recipe.options_of(SWAPPED).get("storage_dtype"):
            yield OptionError("", "leaves swap.storage_dtype nothing to round. Remove that.")


class QuantizedLinear(nn.Linear):
    """A linear layer whose `weight` is the packed bytes, so that swap moves just those."""

    def __init__(self, name: str, original: nn.Linear, packing: Packing, packed: Tensor | StoredTensor) -> None:
        super().__init__(original.in_features, original.out_features, bias=False, device="meta")
        self.name, self.packing, self.bias = name, packing, original.bias
        is_stored = isinstance(packed, StoredTensor)
        value = packed if isinstance(packed, Tensor) else torch.empty(packed.shape, dtype=torch.uint8, device="meta")
        self.weight = nn.Parameter(value, requires_grad=False)
        if is_stored:
            place(self.weight, source=packed)

    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.is_floating_point():
            raise RecipeError(
                f"This model casts the inputs of {self.name} to the type of its weight, which is packed into bytes. "
                "Name such layers in quantization.exclude_modules."
            )
        dtype = arithmetic_dtype(inputs)
        output = _Product.apply(inputs.to(dtype), self.weight, self)
        return output if self.bias is None else output + self.bias.to(dtype)

    def unpacked(self, packed: Tensor, dtype: torch.dtype) -> Tensor:
        return self.packing.unpack(packed, (self.out_features, self.in_features), dtype)

    def dequantized(self) -> Tensor:
        return self.unpacked(value_of(self.weight), torch.float32)


class _Product(torch.autograd.Function):
    """The backward pass unpacks the weight again, so that none is kept whole."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, packed: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(packed)
        return F.linear(inputs, layer.unpacked(packed, inputs.dtype))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ ctx.layer.unpacked(*ctx.saved_tensors, gradient.dtype), None, None


def _identity(weights: Weights, name: str) -> object:
    """Identify a weight, if possible by its place in a file, so that a later start need not read it."""
    stored = weights.locate(name)
    if stored and isinstance(stored.file, TensorFile):
        status = os.fstat(stored.file.file.fileno())
        return str(Path(stored.file.label).resolve()), status.st_size, status.st_mtime_ns, stored.offset
    value = weights.read(name).contiguous()
    return tuple(value.shape), xxhash.xxh3_128_hexdigest(bytes_of(value))
