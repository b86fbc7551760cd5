"""All that one checkpoint holds, taken from a run between two steps."""

import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from recipe_components.checkpoint.encoding import Encoded
from recipe_components.checkpoint.manifest import write_manifest
from recipe_components.checkpoint.named_state import changing_tensors, optimizer_state
from recipe_components.checkpoint.stock_folder import stop_tokens_of
from recipe_components.models.tensor_files import pieces_of
from recipe_engine.config.writer import to_yaml
from recipe_engine.errors import TrainingError
from recipe_engine.files import published_folder
from recipe_engine.recipe import BaseRecipe


class Snapshot:
    def __init__(self, run: BaseRecipe, facts: Mapping[str, Any]) -> None:
        others = {name: part.state_dict() for name, part in run.stateful.items() if name not in ("model", "optimizer")}
        self.states = {
            "model": Encoded(changing_tensors(run.model)),
            "optimizer": Encoded(optimizer_state(run.optimizer, run.model)),
            "rank_0": Encoded(others),
        }
        self.weight_names = [name for name, parameter in run.model.named_parameters() if parameter.requires_grad]
        self.recipe = to_yaml(run.recipe)
        self.facts = {
            "step": run.step,
            "data_hash": run.summary["data_hashes"].get("dataset"),
            "validation": dict(run.validation),
            "stop_tokens": stop_tokens_of(run),
            **facts,
        }

    def detach(self) -> bool:
        """Copy the tensors, so that training can go on. False if some are swapped, and so too large for that."""
        tensors = [state.tensors for state in self.states.values()]
        if not all(isinstance(tensor, Tensor) for own in tensors for tensor in own.values()):
            return False
        for own in tensors:
            own |= {name: item.detach().to("cpu", copy=True) for name, item in own.items() if isinstance(item, Tensor)}
        return True

    def write(self, path: Path, abandoned: threading.Event) -> None:
        untouched = "Earlier checkpoints are untouched."
        for name in self.weight_names:
            if not all(piece.isfinite().all() for piece in pieces_of(self.states["model"].tensors[name])):
                raise TrainingError(f"{path} is not saved: {name} is not finite. Try a lower optimizer.lr. {untouched}")
        try:
            with published_folder(path) as draft:
                for name, state in self.states.items():
                    state.write(draft / name)
                (draft / "recipe.yaml").write_text(self.recipe, encoding="utf-8")
                write_manifest(draft, self.facts)
                if abandoned.is_set():  # The folder may be another run's by now.
                    raise TrainingError(f"{path} is not saved, because the run was interrupted. {untouched}")
        except OSError as error:
            raise TrainingError(f"{path} could not be saved: {error}. {untouched} Make room, and rerun.") from error
