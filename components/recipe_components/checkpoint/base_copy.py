"""Copies a base model's small files into a run whose checkpoints hold all of its weights."""

import shutil

from recipe_components.building import BuiltModel
from recipe_components.export.base_files import files_here
from recipe_components.models.kept_base import KEPT_BASE
from recipe_components.models.wrappers import towers_of
from recipe_engine import BaseRecipe
from recipe_engine.files import published_folder

# A tokenizer takes up to a few tens. What is larger is data or pictures that lie beside the model.
_MOST_BYTES = 64 * 2**20


def keep_base_files(run: BaseRecipe, is_fresh: bool) -> None:
    """Call it on every rank. A run that `is_fresh` has no checkpoint, and may have had another base before."""
    base, copy = BuiltModel.of(run.model).source.pretrained, run.output_dir / KEPT_BASE
    is_whole = run.mesh.ranks.all(all(parameter.requires_grad for parameter in run.model.parameters()))
    if not run.mesh.ranks.is_first:
        return
    if is_fresh and copy.exists():
        shutil.rmtree(copy)
    if is_whole and base and base.folder and not (base.quantization or towers_of(run.model) or copy.exists()):
        with published_folder(copy) as draft:
            for name, path in files_here(base.folder).items():
                if path.stat().st_size <= _MOST_BYTES:
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, draft / name)
