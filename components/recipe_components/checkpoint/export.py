"""The run's result."""

from typing import Literal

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
        if run.error is None and not (has_nothing and not (run.output_dir / "checkpoints").exists()):
            result = StockFolder(run.model, run.tokenizer, stop_tokens_of(run), self.dtype)
            result.write(run.output_dir / "model", run.output_dir / "base_model")
