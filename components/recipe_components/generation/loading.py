"""A run's model, built as its recipe says and given what was trained, with the run's own swap and quantization."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipe_components.adapters.files import load_adapter_weights
from recipe_components.checkpoint.encoding import read_shared_state
from recipe_components.checkpoint.named_state import changing_tensors, require_fit
from recipe_components.generation.swapped import window_open
from recipe_components.models import CausalLM, Freeze, Processor, Tokenizer
from recipe_components.models.names import stock_name
from recipe_components.models.placement import is_offloaded
from recipe_components.models.safetensors_files import index_safetensors
from recipe_components.models.tensor_files import StoredTensor, on_demand
from recipe_components.models.weights import OWN_SOURCE
from recipe_components.swap import LayerSwap
from recipe_engine.assemble import Assembler
from recipe_engine.config.signatures import signature_of
from recipe_engine.config.spec import Recipe, Spec
from recipe_engine.errors import OptionError, RecipeError, some
from recipe_engine.mesh import Mesh
from recipe_engine.protocols import Stage, Transform
from recipe_engine.ranks import Ranks
from recipe_engine.rng import Generators

Values = Mapping[str, StoredTensor]

_NAME = "pretrained_model_name_or_path"
_REMEDY = "Restore it, or name a checkpoint with --step."
# QAT and FP8 round only in passing: the weights that they leave are plain ones.
_ONLY_FOR_TRAINING = ("activation_checkpointing", "kernels", "compile", "distributed", "qat", "fp8")


@dataclass
class RunModels:
    """Makes the models of one run, which can be used until `stack` is closed."""

    recipe: Recipe
    folder: Path
    mesh: Mesh
    stack: ExitStack

    def __post_init__(self) -> None:
        self.result = self.folder / "model"
        self.specs = {path: spec for path, spec in self.recipe.specs.items() if path not in _ONLY_FOR_TRAINING}
        if (swap := self.specs.get("swap")) and "peft" not in self.specs:  # It would round what was trained, too.
            self.specs["swap"] = swap = _with(swap, storage_dtype=None)
        if swap and not swap.options.get("working_dir") and not os.access(self.folder, os.W_OK):
            self.specs["swap"] = _with(swap, working_dir=Path(tempfile.gettempdir()))
        parts = Assembler(replace(self.recipe, specs=self.specs | self._saved_tokenizer()), self.mesh, self.folder)
        self.tokenizer, self.processor = parts.build_tokenizer(), parts.offers["processor"]

    def trained(self, checkpoint: Path | None) -> nn.Module:
        """Of the checkpoint, or else of model/."""
        if checkpoint:
            return self._built(self.specs, partial(_values_in_checkpoint, checkpoint))
        if (self.result / "adapter_config.json").is_file():
            return self._with_adapter(self._built(self.specs))
        if "qat" in self.recipe.specs and "quantization_config" in self._saved_config():
            return self._quantized_result()
        if self._is_stock:  # Then the base model's files need not be there any more.
            model = _with(self.specs["model"], **{_NAME: str(self.result)}, config=None, revision=None)
            return self._built(self.specs | {"model": model})
        return self._built(self.specs, partial(_values_in_result, self.result))

    def base(self) -> nn.Module:
        return self._built(self.specs)

    def _saved_tokenizer(self) -> dict[str, Spec]:
        """The result's copy has the run's chat template, whatever has become of the files that it came from."""
        processor, tokenizer, here = self.specs["processor"], self.specs["tokenizer"], {_NAME: str(self.result)}
        runs_code = any(spec.options.get("trust_remote_code") for spec in (self.specs["model"], tokenizer))
        if runs_code or tokenizer.target is not Tokenizer or not (self.result / "tokenizer_config.json").is_file():
            return {}
        if not any(self.result.glob("*processor_config.json")):
            return {"tokenizer": replace(tokenizer, options=here)}
        if processor.target is not Processor:
            return {}
        return {"processor": replace(processor, options=here), "tokenizer": replace(tokenizer, options={})}

    @property
    def _is_stock(self) -> bool:
        model, own = self.specs["model"], (spec for path, spec in self.specs.items() if path.startswith("transforms."))
        is_ours = isinstance(model.target, type) and issubclass(model.target, CausalLM)
        is_unchanged = "peft" not in self.specs and all(spec.target is Freeze for spec in own)
        return is_ours and is_unchanged and not model.options.get("trust_remote_code")

    def _saved_config(self) -> dict[str, Any]:
        path = self.result / "config.json"
        return json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}

    def _quantized_result(self) -> nn.Module:
        """Only torchao reads its packed weights, through transformers."""
        import transformers

        kind = getattr(transformers, getattr(self.specs["model"].target, "auto_class", CausalLM.auto_class))
        trust = bool(self.specs["model"].options.get("trust_remote_code"))
        return kind.from_pretrained(self.result, device_map=self.mesh.device, trust_remote_code=trust).eval()

    def _with_adapter(self, model: nn.Module) -> nn.Module:
        if not (weights := self.result / "adapter_model.safetensors").is_file():  # Or peft would ask the hub for it.
            raise RecipeError(f"{weights} is missing. {_REMEDY}")
        try:
            load_adapter_weights(model, str(self.result))
        except OptionError as error:
            raise RecipeError(f"{self.result} {error.complaint.rstrip('.')}. {_REMEDY}") from error
        return model

    @torch.no_grad()
    def _built(self, specs: dict[str, Spec], find_values: Callable[[nn.Module], Values] | None = None) -> nn.Module:
        trained, path = _Trained(find_values, "swap" in specs), "transforms.trained"
        spec = Spec(path, specs["model"].node, "", lambda: trained, signature_of(lambda: None))
        parts = _ForUse(replace(self.recipe, specs=specs | {path: spec}), self.mesh, self.folder)
        parts.offers |= {"tokenizer": self.tokenizer, "processor": self.processor}
        # As in training, so that a base model with no files is drawn just as it was.
        Generators(self.mesh.device).seed(self.recipe.seed)
        model = parts.build_model()
        trained.copy_into(model)
        for swap in parts.built.values():
            if isinstance(swap, LayerSwap):
                self.stack.enter_context(window_open(swap, self.mesh))
        return model.eval()


class _ForUse(Assembler):
    def _check_trainable(self, model: nn.Module) -> None:
        """Nothing is trained here."""


class _Trained(Transform):
    """Freezes the model before it is placed, so that swap reads even trained weights from their own files."""

    stage = Stage.COMPILE

    def __init__(self, find_values: Callable[[nn.Module], Values] | None, is_swapped: bool) -> None:
        self.find_values, self.is_swapped = find_values, is_swapped

    def apply(self, model: nn.Module) -> nn.Module:
        self.values = self.find_values(model) if self.find_values else {}
        model.requires_grad_(False)
        if self.is_swapped:
            self.copy_into(model)
        return model

    def copy_into(self, model: nn.Module) -> None:
        """Also once it is built, because a transform's `after_load` may have drawn new values."""
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if name in self.values and tensor.is_meta:
                setattr(tensor, OWN_SOURCE, self.values[name])
            elif name in self.values and not is_offloaded(tensor):
                tensor.copy_(self.values[name].read())


@contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    """The base model, without a second copy of its weights."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    layers: list[Any] = [own for own in model.modules() if isinstance(own, BaseTunerLayer | AuxiliaryTrainingWrapper)]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


def _with(spec: Spec, **options: Any) -> Spec:
    return replace(spec, options=spec.options | {key: item for key, item in options.items() if key in spec.defaults})


def _values_in_checkpoint(checkpoint: Path, model: nn.Module) -> Values:
    saved = read_shared_state(checkpoint, "model")
    require_fit(changing_tensors(model), saved, checkpoint, Ranks())
    return saved


def _values_in_result(result: Path, model: nn.Module) -> Values:
    files = sorted(result.glob("model*.safetensors"))
    saved = {name: stored for file in files for name, stored in index_safetensors(file).items()}
    tensors = model.state_dict(keep_vars=True)
    if hasattr(model, "save_pretrained"):  # It may have saved them in the layout of the model's original files.
        from recipe_components.models.pretrained_weights import PretrainedWeights

        weights = PretrainedWeights(model, files)
        return {
            name: weights.locate(name) or on_demand(partial(weights.read, name), tensor.dtype, tensor.shape)
            for name, tensor in tensors.items()
            if name in weights
        }
    values = {name: saved[stock_name(name)] for name in tensors if stock_name(name) in saved}
    named = model.named_parameters()
    if misfits := [name for name, item in named if name not in values or values[name].shape != item.shape]:
        raise RecipeError(f"{result} does not fit the run's recipe.yaml: {some(misfits)} differ. {_REMEDY}")
    return values
