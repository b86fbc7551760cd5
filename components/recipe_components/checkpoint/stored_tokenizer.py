"""The tokenizer that a stored run was trained with, though its recipe's files may have changed since."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from recipe_components.checkpoint.manifest import read_manifest
from recipe_components.checkpoint.stored_run import StoredRun
from recipe_components.models import Processor, Tokenizer
from recipe_components.models.chat_templates import template_hash
from recipe_components.models.new_tokens import TokenizerInfo
from recipe_engine import Recipe, RecipeError
from recipe_engine.assemble import Assembler
from recipe_engine.config.interpolation import escape
from recipe_engine.mesh import choose_mesh

log = logging.getLogger(__name__)


class Readers(NamedTuple):
    tokenizer: Any
    processor: Any


def readers_of(recipe: Recipe) -> Readers:
    parts = Assembler(recipe, choose_mesh("cpu", "fp32"))
    return Readers(parts.build_tokenizer(), parts.injected["processor"])


def saved_readers(run: StoredRun) -> Readers:
    """Take the copy in model/ if there is one, and else the recipe's."""
    recipe = run.recipe_with(overrides := _naming_result(run))
    if not overrides:
        run.do_without_base(recipe)
    readers = readers_of(recipe)
    options = run.recipe.specs["tokenizer"].options
    # The copy has the added tokens, but cannot tell that the base model lacks them.
    if overrides and (options.get("add_tokens") or options.get("chat_template") == "chatml"):
        with suppress(RecipeError):  # Then the base is gone, and only a whole model/ can be used anyway.
            readers.tokenizer.new_tokens = TokenizerInfo(readers_of(run.recipe).tokenizer).new_tokens
    return readers


def readers_at(run: StoredRun, checkpoint: Path) -> Readers:
    """Take the recipe's, unless only the copy in model/ still has the chat template that the checkpoint had."""
    run.do_without_base(run.recipe)
    recorded, own = read_manifest(checkpoint).get("template_hash"), readers_of(run.recipe)
    if recorded in (None, template_hash(own.tokenizer)):
        return own
    with suppress(RecipeError):
        if template_hash((saved := saved_readers(run)).tokenizer) == recorded:
            log.info("The recipe's chat template has changed since the run, so the copy in its model/ is used.")
            return saved
    log.warning("The chat template has changed since the run, and it has no copy of its own. Put the original back.")
    return own


def _naming_result(run: StoredRun) -> dict[str, Any]:
    model, processor, tokenizer = (run.recipe.specs[slot] for slot in ("model", "processor", "tokenizer"))
    runs_code = any(spec.options.get("trust_remote_code") for spec in (model, tokenizer))
    if runs_code or tokenizer.target is not Tokenizer or not (run.result / "tokenizer_config.json").is_file():
        return {}
    here, unset = {"pretrained_model_name_or_path": escape(str(run.result))}, dict.fromkeys(tokenizer.options)
    if not any(run.result.glob("*processor_config.json")):
        return {"tokenizer": unset | here}
    if processor.target is not Processor:
        return {}
    return {"processor": dict.fromkeys(processor.options) | here, "tokenizer": unset}
