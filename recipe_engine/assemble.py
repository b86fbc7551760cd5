"""Builds a recipe's components, giving each the runtime values that its slot offers."""

import inspect
import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipe_engine.config.checker import lacking_methods
from recipe_engine.config.slots import COMMON_OFFERS, slot_at
from recipe_engine.config.spec import Recipe
from recipe_engine.errors import OptionError, RecipeError, some
from recipe_engine.mesh import Mesh, is_sharded, local_part
from recipe_engine.protocols import ENDLESS, STORED_VALUE, Callback, DeferredModel, Loader, Stateful

log = logging.getLogger(__name__)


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
        self.offers["training_data"] = None  # An export builds the model without it.
        self.offers["reads_weights"] = True  # A plan needs only the model's shape.
        self.built: dict[str, Any] = {}
        self.transform_paths: list[str] = []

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

    def build_loggers(self) -> list[Any]:
        return self.build_group("loggers") if self.mesh.ranks.is_first else []

    def build_tokenizer(self) -> Any:
        """After the processor, which may have it."""
        self.build("processor")
        return self.build("tokenizer")

    def build_datasets(self) -> dict[str, Any]:
        """By slot, the training set first."""
        self.offers["training_data"] = self.build("dataset")
        datasets = {"dataset": self.offers["training_data"]} | {
            slot: self.build(slot) for slot in self.recipe.validation_slots
        }
        for slot, dataset in datasets.items():
            if len(dataset) == 0:
                raise self._refusal(slot, "has no examples.")
            if slot != "dataset" and len(dataset) == ENDLESS:
                raise self._refusal(slot, "is a stream with no end. Limit it with max_rows.")
            if slot != "dataset" and getattr(dataset, "held_out", None):
                raise self._refusal(slot, "holds examples out, which only `dataset` may.")
        if held_out := getattr(datasets["dataset"], "held_out", None):
            if self.recipe.held_out_slot in datasets:
                raise self._refusal(self.recipe.held_out_slot, "is the name of the examples held out. Choose another.")
            datasets[self.recipe.held_out_slot] = held_out
        return datasets

    def build_dataloaders(self, datasets: dict[str, Any]) -> tuple[Loader, dict[str, Loader]]:
        """The training loader, and the validation loaders by slot."""
        for slot, dataset in datasets.items():
            for level, line in report_of(dataset):
                log.log(level, f"{slot}: {line}")
        others = {slot: dataset for slot, dataset in datasets.items() if slot != "dataset"}
        validation = {slot: self.build("dataloader", dataset=data, training=False) for slot, data in others.items()}
        # Last, so that it is the one that is checkpointed as "dataloader".
        return self.build("dataloader", dataset=datasets["dataset"], training=True), validation

    def build_model(self) -> nn.Module:
        source = self.mesh.ranks.patiently(partial(self.build, "model"))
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
        if self.mesh.trained_dtype is torch.float32:
            keep_trainable_in_fp32(model)
        if is_deferred:
            with specs["model"].blamed():
                self.mesh.ranks.patiently(partial(source.load, model))
        # A shard is where its transform has put it, which may be the host.
        model._apply(lambda tensor: tensor if is_sharded(tensor) else tensor.to(self.mesh.device))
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
        present = {name: parameter for name, parameter in trainable.items() if not hasattr(parameter, STORED_VALUE)}
        if unset := [name for name, parameter in present.items() if local_part(parameter).isnan().any()]:
            raise self._refusal("model", f"has weights that are NaN or were never set: {some(unset)}.")

    def _refusal(self, path: str, complaint: str) -> RecipeError:
        return RecipeError(self.recipe.specs[path].place(OptionError("", complaint)))


def report_of(dataset: Any) -> list[tuple[int, str]]:
    """What a data set has to say of itself, with each line's logging level."""
    summary = getattr(dataset, "summary", None)
    lines = [(logging.INFO, summary)] if isinstance(summary, str) else []
    return lines + [(logging.WARNING, warning) for warning in getattr(dataset, "warnings", ())]


def keep_trainable_in_fp32(model: nn.Module) -> None:
    """In 16 bits, most updates are smaller than the gap between neighbouring values and are rounded away."""
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype in (torch.bfloat16, torch.float16):
            parameter.data = parameter.data.float()
