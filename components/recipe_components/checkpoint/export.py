"""The run's result."""

import shutil
import threading
from typing import Literal

from torch import nn

from recipe_components.checkpoint.rebuilding import rebuild
from recipe_components.checkpoint.shelf import Shelf, name_of
from recipe_components.checkpoint.snapshot import Snapshot
from recipe_components.checkpoint.stock_folder import StockFolder, stop_tokens_of
from recipe_engine.mesh import DTYPES
from recipe_engine.protocols import Callback
from recipe_engine.recipe import BaseRecipe


class ModelExport(Callback):
    """Write `model/` when the run finishes or stops: the adapter if there is one, else the whole model.

    Args:
        dtype: The type of the weights there. By default fp32, or for an adapter the type that it was trained in.
    """

    def __init__(self, dtype: Literal["fp32", "bf16", "fp16"] | None = None) -> None:
        self.dtype = DTYPES[dtype] if dtype else None

    def on_start(self, run: BaseRecipe) -> None:
        self.first_step = run.step

    def on_close(self, run: BaseRecipe) -> None:
        # A result with no checkpoint beside it would keep the run from being started again.
        has_nothing = self.first_step == run.step < run.step_scheduler.total_steps
        if run.error is not None or run.mesh.ranks.all(has_nothing and not (run.output_dir / "checkpoints").exists()):
            return
        if not run.mesh.splits_model:
            return run.mesh.ranks.from_first(lambda: self._write(run, run.model))
        # No rank has the whole model, so it is put together from the files that each has written.
        source, scratch = Shelf(run.output_dir).folder / name_of(run.step), run.output_dir / ".result"
        if not run.mesh.ranks.from_first(source.exists):
            Snapshot(run, {}, only_weights=True).write(source := scratch, run.mesh.ranks, threading.Event())
        try:
            run.mesh.ranks.from_first(lambda: self._write(run, rebuild(run.recipe, source, run.output_dir)[0]))
        finally:
            if run.mesh.ranks.is_first:
                shutil.rmtree(scratch, ignore_errors=True)

    def _write(self, run: BaseRecipe, model: nn.Module) -> None:
        result = StockFolder(model, run.processor or run.tokenizer, stop_tokens_of(run), self.dtype)
        result.write(run.output_dir / "model", run.output_dir / "base_model")
