"""The run's result."""

import logging
import shutil
import threading
from typing import Literal

from recipe_components.building import BuiltModel
from recipe_components.checkpoint.export_command import build_for_export
from recipe_components.checkpoint.snapshot import Snapshot
from recipe_components.checkpoint.store import CheckpointStore, name_of
from recipe_components.checkpoint.stored_tokenizer import Readers
from recipe_components.data.examples import stop_tokens_of
from recipe_components.export.hugging_face import HuggingFaceExport
from recipe_components.export.own_files import recover_result
from recipe_components.export.trained import Trained
from recipe_components.traits import RESULT
from recipe_engine import BaseRecipe, Callback
from recipe_engine.declarations import BaseIdentity
from recipe_engine.errors import some
from recipe_engine.mesh import DTYPES

log = logging.getLogger(__name__)


class ModelExport(Callback):
    """Write `model/` when the run finishes or stops: the adapter if there is one, else the whole model.

    Your own files there are kept. So is a file of the result that you have edited, with `.kept` added to its name.

    Args:
        dtype: The type of the weights there. By default fp32, or for an adapter the type that it was trained in.
    """

    provides = (RESULT,)

    def __init__(self, dtype: Literal["fp32", "bf16", "fp16"] | None = None) -> None:
        self.dtype = DTYPES[dtype] if dtype else None

    def on_start(self, run: BaseRecipe) -> None:
        self.first_step = run.step
        run.mesh.ranks.from_first(lambda: recover_result(run.output_dir / "model"))
        if left_out := BuiltModel.of(run.model).trained_beside_adapter():
            log.warning(
                f"These are trained, but model/ will hold only the adapter: {some(left_out)}. Checkpoints have them, "
                "and so will `recipe-run export --merge`. Or name their modules in peft.modules_to_save."
            )

    def on_close(self, run: BaseRecipe) -> None:
        # A result with no checkpoint beside it would keep the run from being started again.
        has_nothing = self.first_step == run.step < run.step_scheduler.total_steps
        if run.error is not None or run.mesh.ranks.all(has_nothing and not (run.output_dir / "checkpoints").exists()):
            return
        if not run.mesh.splits_model:
            return run.mesh.ranks.from_first(lambda: self._write(run, BuiltModel.of(run.model)))
        # No rank has the whole model, so it is put together from the files that each has written.
        source, scratch = CheckpointStore(run.output_dir).folder / name_of(run.step), run.output_dir / ".result"
        if not run.mesh.ranks.from_first(source.exists):
            Snapshot(run, {}, only_weights=True).write(source := scratch, run.mesh.ranks, threading.Event())
        readers = Readers(run.tokenizer, run.processor)
        try:
            run.mesh.ranks.from_first(lambda: self._write(run, build_for_export(run.recipe, source, readers)))
        finally:
            if run.mesh.ranks.is_first:
                shutil.rmtree(scratch, ignore_errors=True)

    def _write(self, run: BaseRecipe, model: BuiltModel) -> None:
        base = run.summary.get("bases", {}).get("model")
        trained = Trained(
            model,
            run.tokenizer,
            run.processor,
            run.recipe,
            run.output_dir,
            run.step,
            stop_tokens_of(run.dataloader),
            run.summary.get("prompt_style", {}),
            BaseIdentity(**base) if base else None,
        )
        HuggingFaceExport(trained, self.dtype, had_result=True).write(run.output_dir / "model")
