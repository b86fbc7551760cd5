"""Builds a recipe's components, giving each the injected arguments of its slot."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from recipe_engine.abilities import SizesBatches
from recipe_engine.bindings import from_components
from recipe_engine.config.checker import lacking_methods
from recipe_engine.config.device_rules import problems_on
from recipe_engine.config.signatures import REQUIRED
from recipe_engine.config.slots import ALWAYS_INJECTED, slot_at
from recipe_engine.config.spec import Recipe
from recipe_engine.declarations import CallbackInfo, DatasetInfo
from recipe_engine.errors import OptionError, RecipeError
from recipe_engine.mesh import Mesh
from recipe_engine.protocols import ENDLESS, Callback, Evaluator, Loader, Purpose, Stage, Stateful

log = logging.getLogger(__name__)


class Assembler:
    """Builds slots in the order in which it is asked for them.

    Attributes:
        injected: The runtime values so far. Each built slot joins them under its own name.
        built: Every part, nested ones too, by recipe path.
        transform_paths: The transforms that were applied to the model, in their order.
        in_use: Holds the built models until it is closed.
    """

    def __init__(self, recipe: Recipe, mesh: Mesh, output_dir: Path | None = None) -> None:
        self.recipe = recipe
        self.mesh = mesh
        self.output_dir = output_dir or recipe.output_dir or Path("outputs")
        self.injected: dict[str, Any] = {"recipe": recipe, "seed": recipe.seed, "mesh": mesh}
        self.injected |= {"output_dir": self.output_dir, "training_data": None}  # An export has no data.
        self.built: dict[str, Any] = {}
        self.transform_paths: list[str] = []
        self.in_use = ExitStack()

    def build(self, path: str, **further: Any) -> Any:
        """Return the slot's component, or None if the slot is off."""
        spec, slot = self.recipe.specs.get(path), slot_at(path)
        if spec is None or slot is None:
            return None
        names, available = (*ALWAYS_INJECTED, *slot.injected), self.injected | further
        for name in spec.signature.options.keys() & set(names) - available.keys() - spec.options.keys():
            if spec.signature.options[name].default is REQUIRED:
                raise self.refusal(path, f"needs `{name}`, and the recipe has none. Add them under that key.")
        if problems := list(problems_on(self.mesh.device.type, [spec])):
            raise RecipeError(*problems)
        was_known = spec.kind is not None
        component = spec.build({name: available[name] for name in names if name in available}, self.built)
        if lacking := lacking_methods(component, slot):
            raise self.refusal(path, lacking)
        # Only now is it known what a factory with no annotation has made.
        for other, complaint in () if was_known else self.recipe.mismatches():
            raise RecipeError(other.place(OptionError("", complaint)))
        self.injected.setdefault(path, component)
        return component

    def build_group(self, group: str) -> list[Any]:
        return [self.build(path) for path in self.recipe.specs if path.startswith(f"{group}.")]

    def build_loggers(self) -> list[Any]:
        return self.build_group("loggers") if self.mesh.ranks.is_first else []

    def build_tokenizer(self) -> Any:
        """Build the processor, and then the tokenizer, which may be the processor's."""
        self.build("processor")
        return self.build("tokenizer")

    def inject_model_context(self) -> None:
        model = self.recipe.specs["model"]
        find_context = model.info.context_length
        self.injected["model_context"] = find_context(model.settings) if callable(find_context) else None

    def build_datasets(self) -> dict[str, Any]:
        """Return the data sets by slot, the training set first."""
        self.inject_model_context()
        self.injected["training_data"] = self.build("dataset")
        datasets = {"dataset": self.injected["training_data"]} | {
            slot: self.build(slot) for slot in self.recipe.validation_slots
        }
        for slot, dataset in datasets.items():
            with self.recipe.specs[slot].blamed():
                is_empty = len(dataset) == 0
            if is_empty:
                raise self.refusal(slot, "has no examples.")
            if slot != "dataset" and len(dataset) == ENDLESS:
                raise self.refusal(slot, "is a stream with no end. Limit it with max_rows.")
            if slot != "dataset" and DatasetInfo(dataset).held_out:
                raise self.refusal(slot, "holds examples out, which only `dataset` may.")
        if held_out := DatasetInfo(datasets["dataset"]).held_out:
            if self.recipe.held_out_slot in datasets:
                raise self.refusal(self.recipe.held_out_slot, "is the name of the examples held out. Choose another.")
            datasets[self.recipe.held_out_slot] = held_out
        return datasets

    def build_dataloaders(self, datasets: dict[str, Any]) -> tuple[Loader, dict[str, Loader]]:
        """Return the training loader, and the validation loaders by slot. `rollouts` is built too, as it sizes them."""
        for slot, dataset in datasets.items():
            for level, line in report_of(dataset):
                log.log(level, f"{slot}: {line}")
        others = {slot: dataset for slot, dataset in datasets.items() if slot != "dataset"}
        validation = {slot: self.build("dataloader", dataset=data, training=False) for slot, data in others.items()}
        # Last, so that it is the one that is checkpointed as "dataloader".
        training = self.build("dataloader", dataset=datasets["dataset"], training=True)
        if not isinstance(rollouts := self.build("rollouts", validation_data=others), SizesBatches):
            return training, validation
        return rollouts.at_full_size(training), {slot: rollouts.at_full_size(own) for slot, own in validation.items()}

    def build_evaluators(self, datasets: dict[str, Any]) -> dict[str, Evaluator]:
        validation = {slot: dataset for slot, dataset in datasets.items() if slot != "dataset"}
        names = self.recipe.evaluator_names
        return {name: self.build(f"evaluators.{name}", validation_data=validation) for name in names}

    def build_model(self) -> nn.Module:
        """Build the model that is trained."""
        built = from_components("building:build_model")(self.recipe, Purpose.TRAIN, self)
        return self.in_use.enter_context(built).module

    def build_models(self, purpose: Purpose = Purpose.INFER) -> dict[str, nn.Module]:
        """Build the further models, but for those that the objective loads itself."""
        if not self.recipe.models:
            return {}
        for spec in self.recipe.specs.values():
            if check := spec.info.check_models:
                check(spec.settings, self.recipe, self.injected["tokenizer"], self.injected["training_data"])
        objective = self.recipe.specs["objective"]
        left = objective.info.loads_models(objective.settings) if objective.info.loads_models else ()
        load = self.injected["load_model"] = partial(self.loaded_model, purpose=purpose)
        models = {name: self.in_use.enter_context(load(name)) for name in self.recipe.models if name not in left}
        return self.injected.setdefault("models", models)

    @contextmanager
    def loaded_model(self, name: str, purpose: Purpose) -> Iterator[nn.Module]:
        """Hold a further model. Each rank has all of it, and none of its parts is a callback or is saved."""
        own = Assembler(self.recipe.models[name], Mesh(self.mesh.device, self.mesh.precision), self.output_dir)
        own.injected |= {key: self.injected[key] for key in ("tokenizer", "processor", "training_data")}
        if (find := own.recipe.specs["model"].info.own_tokenizer) and (tokenizer := find(own.recipe)):
            own.injected |= {"tokenizer": tokenizer, "processor": None, "training_data": None}
        with from_components("building:build_model")(own.recipe, purpose, own) as built:
            yield built.module.requires_grad_(False).eval()

    def build_optimizer(self) -> torch.optim.Optimizer:
        groups = self.build("param_groups")
        with self.recipe.specs["param_groups"].blamed():
            groups = list(groups)
        return self.build("optimizer", params=groups)

    def build_lr_scheduler(self) -> Any:
        scheduler = self.build("lr_scheduler")
        try:
            inspect.signature(scheduler.step).bind()
        except TypeError as error:
            raise self.refusal("lr_scheduler", f"must step with no argument, but it is {error}.") from error
        return scheduler

    def callbacks(self) -> dict[str, Callback]:
        """Return every part that is a callback, whichever slot it fills, by recipe path."""
        before = [path for path in self.transform_paths if path == "model" or self.built[path].stage < Stage.PLACE]
        early = [path for path, part in self.built.items() if CallbackInfo(part).precedes_placement]
        paths = dict.fromkeys([*before, *early, *self.transform_paths, *self.built])
        return {path: self.built[path] for path in paths if isinstance(self.built[path], Callback)}

    def stateful(self) -> dict[str, Stateful]:
        """Return what a checkpoint holds. The model answers for its own parts, and validation data has no position."""
        return {
            path: part
            for path, part in self.built.items()
            if isinstance(part, Stateful) and not path.startswith(("model.", "validation_dataset"))
        }

    def refusal(self, path: str, complaint: str) -> RecipeError:
        return RecipeError(self.recipe.specs[path].place(OptionError("", complaint)))


def report_of(dataset: Any) -> list[tuple[int, str]]:
    """Return what a data set has to say of itself, with each line's logging level."""
    info = DatasetInfo(dataset)
    lines = [(logging.INFO, info.summary)] if isinstance(info.summary, str) else []
    return lines + [(logging.WARNING, warning) for warning in info.warnings]
