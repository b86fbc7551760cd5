"""Builds a recipe's model for a purpose. Nothing else applies transforms."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from recipe_components.building.built_model import BuiltModel, Source
from recipe_components.building.fake_tensors import fake_like
from recipe_components.building.vocabulary import check_vocabulary, warn_of_untrained_stops
from recipe_components.models.info import DeferredModelInfo, ModelInfo
from recipe_components.models.mixed_precision import allow_mixed_types
from recipe_components.models.names import stock_name
from recipe_components.models.placement import (
    is_offloaded,
    keep_trainable_in_fp32,
    materialize,
    offload,
    place,
    placement_of,
)
from recipe_components.models.weights import Weights
from recipe_components.quantization.packed_base import PackedBase
from recipe_components.storage.tensor_files import StoredTensor, on_demand
from recipe_components.traits import SWAPPED
from recipe_engine import Mesh, Purpose, Recipe, RecipeError, Stage
from recipe_engine.abilities import DryRuns
from recipe_engine.assemble import Assembler
from recipe_engine.config.slots import slot_at
from recipe_engine.config.targets import Importer
from recipe_engine.declarations import TransformInfo
from recipe_engine.errors import some
from recipe_engine.mesh import choose_mesh, is_sharded, local_part
from recipe_engine.protocols import DeferredModel
from recipe_engine.rng import Generators

Values = Mapping[str, StoredTensor]


class TrainedWeights(NamedTuple):
    """Values to put in place of the base's. `find` gives them by their names in the transformed model."""

    folder: Path
    find: Callable[[nn.Module], Values]


def build_model(
    recipe: Recipe, purpose: Purpose, parts: Assembler | None = None, trained: TrainedWeights | None = None
) -> BuiltModel:
    """Build the model on meta, apply the transforms that serve the purpose, and load its weights.

    For an export, large weights stay in their files. To be measured, a model gets fake tensors in place of weights.

    Args:
        parts: The assembler that has built the tokenizer. By default, a new one for this process alone.
        trained: What a run has trained, for inference or an export.
    """
    if parts is None:
        device, precision = ("cpu", "fp32") if purpose is Purpose.EXPORT else (recipe.device, recipe.precision)
        parts = Assembler(recipe, choose_mesh("cpu" if purpose is Purpose.MEASURE else device, precision))
        parts.build_tokenizer()
    generators = Generators(parts.mesh.device)
    with nullcontext() if purpose is Purpose.TRAIN else generators.preserved():
        # So that weights which no file has are drawn alike for every purpose, with the data or without.
        generators.seed(recipe.seed)
        made = parts.mesh.ranks.without_timeout(
            partial(parts.build, "model", reads_weights=purpose is not Purpose.MEASURE)
        )
        if not isinstance(made, nn.Module | DeferredModel):
            raise parts.refusal("model", f"must be a torch.nn.Module, but its target gave a {type(made).__name__}.")
        builder = _Builder(parts, purpose, made, trained)
        check_vocabulary(builder.module, parts.injected.get("tokenizer"), parts.injected["training_data"])
        return builder.build(builder.transforms_of_recipe())


def build_unnamed_model(made: DeferredModel, transforms: dict[str, Any], recipe: Recipe, mesh: Mesh) -> BuiltModel:
    """Build for inference a model that no slot of the recipe names, such as a diffusion pipeline's text encoder."""
    parts = Assembler(replace(recipe, specs={}, models={}), Mesh(mesh.device, mesh.precision))
    return _Builder(parts, Purpose.INFER, made, None).build(transforms)


class _Builder:
    def __init__(
        self, parts: Assembler, purpose: Purpose, made: nn.Module | DeferredModel, trained: TrainedWeights | None
    ) -> None:
        self.parts, self.purpose, self.trained = parts, purpose, trained
        self.specs, self.mesh = parts.recipe.specs, parts.mesh
        self.deferred = None if isinstance(made, nn.Module) else made
        self.module = made if isinstance(made, nn.Module) else made.module
        self.weights: Weights | None = self.deferred.weights if self.deferred else None
        self.source = Source(
            name=ModelInfo(self.module).name_or_path or None,
            options=self.specs["model"].settings if self.specs else {},
            file_dtype=DeferredModelInfo(made).file_dtype,
            weight_count=sum(parameter.numel() for parameter in self.module.parameters()),
            weights=self.weights,
            pretrained=DeferredModelInfo(made).pretrained,
        )

    def transforms_of_recipe(self) -> dict[str, Any]:
        paths = [path for path in self.specs if (slot := slot_at(path)) and slot.is_transform and self._serves(path)]
        built = {path: self.parts.build(path, weights=self.weights) for path in paths}
        # Asked again, because only now is it known what a factory has made.
        return {path: built[path] for path in sorted(filter(self._serves, paths), key=lambda path: built[path].stage)}

    def _serves(self, path: str) -> bool:
        slot = slot_at(path)
        usual = Importer([]).resolve(slot.target) if slot and slot.target else None
        declared = (TransformInfo(owner).purposes for owner in (self.specs[path].target, self.specs[path].kind, usual))
        return self.purpose in next((own for own in declared if own is not None), Purpose)

    def build(self, transforms: dict[str, Any]) -> BuiltModel:
        self.transforms = transforms
        if self.mesh.dtype is not torch.float32:  # First, so that it also holds in a module that is recomputed.
            allow_mixed_types(self.module)
        if self.weights and self.source.pretrained and (kind := self.source.pretrained.quantization):
            packing = PackedBase(self.weights, kind, self.parts.recipe, transforms.values())
            self.transforms = {"model": packing} | transforms
        placing = [path for path, transform in self.transforms.items() if transform.stage >= Stage.PLACE]
        for path in (path for path in self.transforms if path not in placing):
            self._apply(path)
        if self.purpose is Purpose.TRAIN and self.weights:
            given = self.parts.injected
            warn_of_untrained_stops(self.module, self.weights, given.get("tokenizer"), given["training_data"])
        values = self._trained_values()
        with self._frozen_for_inference():
            if placing:
                self._put_in(values)
            for path in placing:
                self._apply(path)
            if self.mesh.trained_dtype is torch.float32:
                keep_trainable_in_fp32(self.module)
            self._load(values)
        for path, transform in () if self.purpose is Purpose.MEASURE else self.transforms.items():
            with self._blamed(path):
                transform.after_load(self.module)
        self._put_in(values)  # Again, because `after_load` may have drawn new values.
        self._check(values)
        is_for_training = self.purpose in (Purpose.TRAIN, Purpose.MEASURE)
        self.parts.transform_paths = list(self.transforms)
        self.parts.built["model"] = self.parts.injected["model"] = self.module.train(is_for_training)
        return BuiltModel(self.module, self.mesh, self.purpose, self.source, self.transforms)

    def _blamed(self, path: str) -> AbstractContextManager[None]:
        return self.specs[path].blamed() if path in self.specs else nullcontext()

    def _apply(self, path: str) -> None:
        transform = self.transforms[path]
        with self._blamed(path):
            if self.purpose is Purpose.MEASURE and isinstance(transform, DryRuns):
                transform.dry_run(self.module)
            else:
                self.module = transform.apply(self.module)
        if not isinstance(self.module, nn.Module):
            raise self.parts.refusal(path, f"must return the model from `apply`, and not {self.module!r}.")

    @contextmanager
    def _frozen_for_inference(self) -> Iterator[None]:
        """A frozen weight keeps the run's precision, and swap reads it from its own file and makes no copy."""
        thawed = [item for item in self.module.parameters() if item.requires_grad and self.purpose is Purpose.INFER]
        for parameter in thawed:
            parameter.requires_grad_(False)
        yield
        for parameter in thawed:
            parameter.requires_grad_(True)

    def _load(self, values: Values) -> None:
        if self.purpose is Purpose.MEASURE:
            for parameter in (item for item in self.module.parameters() if item.is_meta):
                materialize(parameter, fake_like(parameter))
            return
        # A transform that works beside swap has been written for weights that are not in memory.
        is_touched = any(TransformInfo(transform).touches_weights for transform in self.transforms.values())
        if self.purpose is Purpose.EXPORT and (not is_touched or self.parts.recipe.provides(SWAPPED)):
            self._leave_in_files(values)
        if self.deferred:
            with self._blamed("model"):
                self.mesh.ranks.without_timeout(partial(self.deferred.load, self.module))
        # A shard is where its transform has put it, which may be the host.
        self.module._apply(lambda tensor: tensor if is_sharded(tensor) else tensor.to(self.mesh.device))

    def _leave_in_files(self, values: Values) -> None:
        """Make placeholders of the base model's matrices, so that each is read only when it is written."""
        for name, parameter in self.module.named_parameters():
            key, stored = stock_name(name), placement_of(parameter).source
            is_large = parameter.is_meta and parameter.ndim > 1 and ".modules_to_save." not in name
            if is_large and self.weights is not None and key in self.weights:
                computed = on_demand(partial(self.weights.read, key), parameter.dtype, parameter.shape)
                stored = values.get(name) or stored or self.weights.locate(key) or computed
            elif name in values:
                continue
            if stored:
                offload(parameter, torch.tensor(torch.nan).to(parameter.dtype).expand(parameter.shape), stored)

    def _trained_values(self) -> Values:
        values = self.trained.find(self.module) if self.trained else {}
        shapes = {name: tuple(tensor.shape) for name, tensor in self.module.state_dict().items()} if values else {}
        self._refuse_misfits([name for name, value in values.items() if shapes.get(name) != value.shape])
        return values

    @torch.no_grad()
    def _put_in(self, values: Values) -> None:
        for name, tensor in (*self.module.named_parameters(), *self.module.named_buffers()):
            if name in values and tensor.is_meta:
                place(tensor, source=values[name])
            elif name in values and not is_offloaded(tensor):
                tensor.copy_(values[name].read())

    def _check(self, values: Values) -> None:
        trainable = {name: item for name, item in self.module.named_parameters() if item.requires_grad}
        self._refuse_misfits([name for name in trainable if name not in values])
        if self.purpose is not Purpose.TRAIN:
            return
        if not trainable:
            raise self.parts.refusal("model", "has no trainable parameter. Freeze less, or add an adapter with `peft`.")
        if unset := [name for name, item in trainable.items() if not is_offloaded(item) and _has_nan(item)]:
            raise self.parts.refusal("model", f"has weights that are NaN or were never set: {some(unset)}.")

    def _refuse_misfits(self, names: list[str]) -> None:
        if self.trained and names:
            raise other_weights(self.trained.folder, names)


def other_weights(folder: object, names: list[str]) -> RecipeError:
    remedy = "Use the model, adapter and freezing of its own recipe.yaml, or start from its `recipe-run export`."
    return RecipeError(f"{folder} has other trained weights than this model: {some(names)} differ. {remedy}")


def _has_nan(parameter: torch.Tensor) -> bool:
    return bool(local_part(parameter).isnan().any())
