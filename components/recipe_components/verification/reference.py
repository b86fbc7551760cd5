"""The run's side of a comparison: its model in fp32, and what that makes of some of its examples."""

import gc
import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from recipe_components.building import BuiltModel
from recipe_components.checkpoint.store import step_of
from recipe_components.checkpoint.stored_run import StoredRun
from recipe_components.checkpoint.stored_tokenizer import readers_at
from recipe_components.export.trained import Trained
from recipe_components.generation.loading import RunModels
from recipe_components.generation.streaming import fits
from recipe_components.models.heap import trim_heap
from recipe_components.traits import FROZEN, SWAPPED
from recipe_components.verification.examples import samples_of
from recipe_components.verification.scores import Scores, score
from recipe_engine import Mesh, RecipeError
from recipe_engine.assemble import Assembler

# How many examples are compared, and of how many tokens. Each takes a pass through a swapped model.
_WHOLE, _SWAPPED = (8, 1024), (4, 256)


class Reference:
    """Holds the run's model until `release`, so that only one model is in memory at a time.

    Args:
        checkpoint: None for the result in model/.
        room: How many bytes a model may take. A larger one is swapped.
    """

    def __init__(self, run: StoredRun, checkpoint: Path | None, mesh: Mesh, room: int, stack: ExitStack) -> None:
        self.run, self.checkpoint, self.mesh, self.room = run, checkpoint, mesh, room
        self.held = stack.enter_context(ExitStack())
        self.models = RunModels(run, mesh, self.held, readers_at(run, checkpoint) if checkpoint else None)
        parts = Assembler(run.recipe, mesh)
        parts.injected |= {"tokenizer": self.models.tokenizer, "processor": self.models.processor}
        self.fits = fits(parts.build("model", reads_weights=False).module, mesh, room)
        self.models.overrides = self._swap_overrides()
        self.trained = self._trained()
        self.samples, self.lack_of_data = samples_of(self.trained, *(_WHOLE if self.fits else _SWAPPED))

    def _swap_overrides(self) -> dict[str, Any]:
        swap = self.run.recipe.provider(SWAPPED)
        if self.fits:
            return {swap.path: None} if swap else {}
        unset = dict.fromkeys(swap.options.keys() - {"blocks", "working_dir"}) if swap else {}
        own = {"prefetch": 0, "store": "disk"} | ({} if swap else {"working_dir": tempfile.gettempdir()})
        overrides: dict[str, Any] = {swap.path if swap else "swap": unset | own}
        if not (swap or self.run.recipe.provides(FROZEN)):  # Swap refuses some optimizers, though none is used here.
            optimizer = self.run.recipe.specs["optimizer"]
            overrides |= {f"optimizer.{option}": None for option in optimizer.options}
            overrides["optimizer._target_"] = "torch.optim.SGD"
        return overrides

    def _trained(self) -> Trained:
        run, models = self.run, self.models
        return Trained(
            BuiltModel.of(models.trained(self.checkpoint)),
            models.tokenizer,
            models.processor,
            run.recipe,
            run.folder,
            (step_of(self.checkpoint.name) if self.checkpoint else None) or run.summary.get("step", 0),
            run.stop_tokens(self.checkpoint),
            run.summary.get("prompt_style", {}),
            models.base_identity,
        )

    @cached_property
    def scores(self) -> Scores:
        return score(self.trained.model.module, self.samples, self.mesh)

    @property
    def texts(self) -> list[str]:
        return [self.trained.tokenizer.decode(sample.tokens) for sample in self.samples]

    def release(self) -> Scores:
        """Score the run's model and let go of it."""
        scores = self.scores
        self.held.close()
        del self.trained
        gc.collect()
        trim_heap()
        return scores

    def base_scores(self, places: Tensor | None = None) -> Scores | None:
        try:
            with self.held:
                scores = score(self.models.base(), self.samples, self.mesh)
        except RecipeError:
            return None
        return scores if places is None else scores.at(places)
