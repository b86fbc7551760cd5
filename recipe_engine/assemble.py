"""Builds a recipe's components, giving each the runtime values that its slot offers."""

import inspect
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipe_engine.config.checker import lacking_methods
from recipe_engine.config.slots import COMMON_OFFERS, slot_at
from recipe_engine.config.spec import Recipe
from recipe_engine.errors import OptionError, RecipeError, some
from recipe_engine.mesh import Mesh
from recipe_engine.protocols import Callback, DeferredModel, Loader, Stateful


class Assembler:
    """Builds slots in the order that `BaseRecipe.setup` asks for them.

    Attributes:
        offers: The runtime values so far. Each built slot joins them under its own name.
        built: Every part, nested ones too, by recipe path.
    """

    def __init__(self, recipe: Recipe, mesh: Mesh, output_dir: Path) -> None:
        self.recipe = recipe
        self.mesh = mesh
        self.offers: dict[str, Any] = {"recipe": recipe, "seed": recipe.seed, "mesh": mesh, "output_dir": output_dir}
        self.built: dict[str, Any] = {}
        self.transform_paths: list[str] = []

    @property
    def validation_slots(self) -> list[str]:
        return [path for path in self.recipe.specs if path.startswith("validation_dataset")]

    def build(self, path: str, **extra_offers: Any) -> Any:
        """The slot's component, or None if the slot is off."""
        spec, slot = self.recipe.specs.get(path), slot_at(path)
        if spec is None or slot is None:
            return None
        available = self.offers | extra_offers
        component = spec.build({name: available[name] for name in (*COMMON_OFFERS, *slot.offers)}, self.built)
        if lacking := lacking_methods(component, slot):
            raise self._refusal(path, lacking)
        self.offers.setdefault(path, component)
        return component

    def build_group(self, group: str) -> list[Any]:
        return [self.build(path) for path in self.recipe.specs if path.startswith(f"{group}.")]

    def build_dataloader(self, slot: str) -> Loader:
        dataset = self.build(slot)
        if len(dataset) == 0:
            raise self._refusal(slot, "has no examples.")
        before = dict(self.built)
        loader = self.build("dataloader", dataset=dataset, training=slot == "dataset")
        self.built |= before  # The path "dataloader" stays the training loader's.
        return loader

    def data_hashes(self) -> dict[str, str]:
        slots = ["dataset", *self.validation_slots]
        return {slot: self.built[slot].fingerprint for slot in slots if hasattr(self.built.get(slot), "fingerprint")}

    def build_model(self) -> nn.Module:
        source = self.build("model")
        is_deferred = not isinstance(source, nn.Module)
        if is_deferred and not isinstance(source, DeferredModel):
            raise self._refusal("model", f"must be a torch.nn.Module, but its target gave a {type(source).__name__}.")
        model = source.module if is_deferred else source
        specs = self.recipe.specs
        paths = [path for path in specs if (slot := slot_at(path)) and "apply" in slot.methods]
        transforms = {path: self.build(path, weights=source.weights if is_deferred else None) for path in paths}
        self.transform_paths = sorted(paths, key=lambda path: transforms[path].stage)
        for path in self.transform_paths:
            with specs[path].blamed():
                model = transforms[path].apply(model)
        _keep_trainable_in_fp32(model)
        if is_deferred:
            with specs["model"].blamed():
                source.load(model)
        model.to(self.mesh.device)
        for path in self.transform_paths:
            with specs[path].blamed():
                transforms[path].after_load(model)
        self._check_trainable(model)
        self.built["model"] = self.offers["model"] = model.train()
        return model

    def build_optimizer(self) -> torch.optim.Optimizer:
        return self.build("optimizer", params=list(self.build("param_groups")))

    def build_lr_scheduler(self) -> Any:
        scheduler = self.build("lr_scheduler")
        try:
            inspect.signature(scheduler.step).bind()
        except TypeError as error:
            raise self._refusal("lr_scheduler", f"must step with no argument, but it is {error}.") from error
        return scheduler

    def callbacks(self) -> list[Callback]:
        """Every part that is a callback, whichever slot it fills."""
        paths = dict.fromkeys([*self.transform_paths, *self.built])
        return [self.built[path] for path in paths if isinstance(self.built[path], Callback)]

    def stateful(self) -> dict[str, Stateful]:
        """What a checkpoint holds. The model answers for its own parts, and validation data has no position."""
        return {
            path: part
            for path, part in self.built.items()
            if isinstance(part, Stateful) and not path.startswith(("model.", "validation_dataset"))
        }

    def _check_trainable(self, model: nn.Module) -> None:
        trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        if not trainable:
            raise self._refusal("model", "has no trainable parameter. Freeze less, or add an adapter with `peft`.")
        if unset := [name for name, parameter in trainable.items() if parameter.isnan().any()]:
            raise self._refusal("model", f"has weights that are NaN or were never set: {some(unset)}.")

    def _refusal(self, path: str, complaint: str) -> RecipeError:
        return RecipeError(self.recipe.specs[path].place(OptionError("", complaint)))


def _keep_trainable_in_fp32(model: nn.Module) -> None:
    """In 16 bits, most updates are smaller than the gap between neighbouring values and are rounded away."""
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype in (torch.bfloat16, torch.float16):
            parameter.data = parameter.data.float()
