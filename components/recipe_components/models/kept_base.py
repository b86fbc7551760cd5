"""What a run that trains every weight keeps of its base, so that its checkpoints need no other file."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from recipe_components.models.configs import NAME
from recipe_components.models.identity import identify_model
from recipe_engine import Recipe
from recipe_engine.config.changes import WEIGHT_SLOTS

KEPT_BASE = "base_config"


class KeptBase(str):
    """The path of a base's files without its weights. No recipe can name one, since only a checkpoint may fill it."""


class BlankWeights:
    """Zeros, which a checkpoint is about to replace."""

    def __init__(self, model: nn.Module) -> None:
        self.shapes = {name: parameter.shape for name, parameter in model.named_parameters(remove_duplicate=False)}

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def locate(self, name: str) -> None:
        return None

    def read(self, name: str) -> Tensor:
        return torch.zeros(self.shapes[name])


def do_without_base(recipe: Recipe, run: Path) -> bool:
    """If the base is gone and the run's checkpoints need none, make the recipe name what the run has of it."""
    options: dict[str, Any] = recipe.specs["model"].options
    name, substitute = options.get(NAME), _substitute(recipe, run)
    if substitute and name == substitute:
        return True
    # A hub model that cannot be reached may come back, and its own files are the better ones.
    is_usable = substitute and name and (isinstance(substitute, KeptBase) or Path(name).is_absolute())
    if not is_usable or identify_model(options):
        return False
    for spec in (recipe.specs[slot] for slot in ("model", "processor", "tokenizer")):
        if spec.options.get(NAME) == name:
            spec.options[NAME] = substitute
    return True


def _substitute(recipe: Recipe, run: Path) -> str | None:
    if (run / KEPT_BASE / "config.json").is_file():
        return KeptBase(run / KEPT_BASE)
    # Release 0.1.0 kept none, but the result of plain full fine-tuning is a model of the same shape.
    is_plain = [path for path in recipe.specs if path.partition(".")[0] in WEIGHT_SLOTS] == ["model"]
    return str(run / "model") if is_plain and (run / "model/config.json").is_file() else None
