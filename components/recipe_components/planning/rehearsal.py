"""A run that is built as training would build it, but in one process, on the CPU and with blank weights."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from recipe_components.models.blocks import find_blocks
from recipe_components.models.placement import materialize
from recipe_components.models.recompute import Recomputed
from recipe_components.objectives.next_token import NextToken
from recipe_components.planning.blanks import SkippedArithmetic, blank_like
from recipe_components.swap.footprint import Footprint, measure
from recipe_engine.assemble import Assembler, keep_trainable_in_fp32
from recipe_engine.config.slots import slot_at
from recipe_engine.config.spec import Recipe
from recipe_engine.config.targets import raised_at
from recipe_engine.errors import OptionError, TrainingError, first_line
from recipe_engine.mesh import DATA, Mesh
from recipe_engine.recipe import BaseRecipe
from recipe_engine.rng import Generators

log = logging.getLogger(__name__)

# These need the weights' values, or other ranks. What they do to memory is worked out instead.
_LEFT_OUT = ("swap", "distributed", "quantization", "qat", "fp8", "compile")
# Looking at more micro-batches would take longer than all the rest.
_MOST_SPANS = 20_000


class Rehearsal:
    """`mesh` is that of a rank of the real run.

    Attributes:
        file_dtype: That of the model's files, if it has any and they say.
        packed: The bytes that each quantized weight will take.
        recomputed: How many blocks the recipe recomputes whole.
    """

    def __init__(self, recipe: Recipe, mesh: Mesh) -> None:
        self.recipe, self.mesh = recipe, mesh
        alone = Mesh(torch.device("cpu"), mesh.precision, trained_dtype=mesh.trained_dtype)
        self.parts = parts = Assembler(recipe, alone, recipe.output_dir or Path("outputs"))
        parts.offers["reads_weights"] = False
        self.run = run = BaseRecipe()
        run.recipe, run.mesh, run.generators = recipe, alone, Generators()
        run.generators.seed(recipe.seed)
        parts.build_tokenizer()
        run.dataloader, run.validation_dataloaders = parts.build_dataloaders(parts.build_datasets())
        self._schedule()
        self.packed: dict[Tensor, int] = {}
        run.model = parts.offers["model"] = self._model()
        self.swap = parts.build("swap", mesh=mesh, weights=None)
        self.blocks = self._blocks()
        self.recomputed = 0
        for block in self.blocks.values():  # Since what such a block would keep must be measured too.
            if isinstance(block.forward, Recomputed):
                block.forward, self.recomputed = block.forward.forward, self.recomputed + 1
        with _on_blanks():
            run.objective, run.optimizer = parts.build("objective"), parts.build_optimizer()
        if isinstance(run.objective, NextToken):
            _assume_padding(run.objective)

    def _schedule(self) -> None:
        scheduler = self.run.step_scheduler = self.parts.build("step_scheduler", dataloader=self.run.dataloader)
        self.parts.offers["total_steps"] = scheduler.total_steps
        if hasattr(scheduler, "global_batch_size"):
            share = math.ceil(scheduler.global_batch_size / self.mesh.size(*DATA))
            scheduler.local_batch_size = min(scheduler.local_batch_size, share)
        self.spans = list(islice(getattr(scheduler, "spans_ahead", list)(), _MOST_SPANS))

    def _model(self) -> nn.Module:
        specs, source = self.recipe.specs, self.parts.build("model")
        model, self.file_dtype = getattr(source, "module", source), getattr(source, "file_dtype", None)
        self.own_weights = sum(parameter.numel() for parameter in model.parameters())
        self.quantization = self.parts.build("quantization", weights=None)
        if hasattr(self.quantization, "layers_in"):
            with specs["quantization"].blamed():
                layers = [layer for block in self.quantization.layers_in(model) for layer in block.values()]
            self.packed = {layer.weight: self.quantization.packing.nbytes(*layer.weight.shape) for layer in layers}
        paths = [path for path in specs if path not in _LEFT_OUT and (own := slot_at(path)) and "apply" in own.methods]
        transforms = {path: self.parts.build(path, weights=getattr(source, "weights", None)) for path in paths}
        for path in sorted(paths, key=lambda path: transforms[path].stage):
            with specs[path].blamed():
                model = transforms[path].apply(model)
        if self.mesh.trained_dtype is torch.float32:
            keep_trainable_in_fp32(model)
        for parameter in model.parameters():
            if parameter.is_meta:
                materialize(parameter, blank_like(parameter))
        return model.train()

    def _blocks(self) -> dict[str, nn.Module]:
        if self.swap:
            with self.recipe.specs["swap"].blamed():
                return find_blocks(self.run.model, getattr(self.swap, "patterns", None))
        with suppress(OptionError):
            return find_blocks(self.run.model)
        return {"": self.run.model}

    def footprint(self, in_full: bool) -> Footprint:
        with _on_blanks():
            return measure(self.run, list(self.blocks.values()), (), self.spans, in_full)

    def tokens(self) -> int | None:
        """Of the whole run. Beyond the micro-batches that are looked at, examples are taken to be as long."""
        loader, scheduler = self.run.dataloader, self.run.step_scheduler
        lengths: list[Any] = (
            [loader.lengths_in(span) for span in self.spans] if hasattr(loader, "lengths_in") else [None]
        )
        if not lengths or None in lengths or not hasattr(scheduler, "sizes"):
            return None
        return round(sum(map(sum, lengths)) / sum(map(len, lengths)) * scheduler.sizes.seen_by(scheduler.total_steps))

    def state_per_weight(self) -> float:
        """The bytes of the optimizer's state for each byte that is trained, found by taking a step."""
        optimizer: Any = self.run.optimizer
        trained = [parameter for parameter in self.run.model.parameters() if parameter.requires_grad]
        for parameter in trained:
            parameter.grad = blank_like(parameter)
        try:
            with SkippedArithmetic():
                getattr(optimizer, "train", lambda: None)()
                optimizer.step()
                state = [leaf for leaf in tree_leaves(optimizer.state_dict()["state"]) if isinstance(leaf, Tensor)]
        except Exception as error:  # Any optimizer may be named, and this is not the kind of step that it expects.
            log.warning(f"The optimizer's state is taken to be as large as Adam's: {first_line(error)}.")
            return 2.0
        return sum(tensor.nbytes for tensor in state) / max(sum(parameter.nbytes for parameter in trained), 1)


def _assume_padding(objective: NextToken) -> None:
    """Blank weights show no leak between examples, but a convolution along the sequence has one."""
    if any(isinstance(module, nn.Conv1d) for module in objective.model.modules()):
        objective.arranger.can_pack = False
        objective.attention_per_example = objective.arranger.attention_per_example = False


@contextmanager
def _on_blanks() -> Iterator[None]:
    try:
        with SkippedArithmetic():
            yield
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        raise TrainingError(
            f"This recipe cannot be planned, because its model does not run on blank weights: {first_line(error)} "
            f"({raised_at(error)}). Train with --swap.memory SIZE, which measures the real one before step 1."
        ) from error
