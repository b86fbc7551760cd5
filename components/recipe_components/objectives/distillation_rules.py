"""The teachers and the settings that distillation refuses, and those that have no effect."""

import logging
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from recipe_components.data.lengths import longest_in
from recipe_components.lm.teacher import Teacher
from recipe_components.models.same_tokenizer import require_same_tokenizer, unlearned_texts
from recipe_components.traits import ADAPTER, CLASSIFIER, DENOISER, IMAGES, ROLLOUTS, SEES_IMAGES
from recipe_engine import NoEffect, OptionError, Recipe, RecipeError, Void
from recipe_engine.config.spec import Spec
from recipe_engine.declarations import DatasetInfo

log = logging.getLogger(__name__)

TEACHER = "teacher"

VOID_OPTIONS = (
    Void(
        "temperature",
        "divergence",
        "top_k",
        when=lambda options, recipe: not options["kd_ratio"],
        reason="when kd_ratio is 0. Remove it.",
    ),
)


def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
    if TEACHER not in recipe.models:
        remedy = "Name it with models.teacher.pretrained_model_name_or_path"
        others = f", or rename models.{next(iter(recipe.models))}" if recipe.models else ""
        yield OptionError("", f"needs models.teacher, the model to learn from. {remedy}{others}.")
        return
    if not options["kd_ratio"]:
        yield NoEffect("kd_ratio", "is 0, so models.teacher has no effect and is not loaded. Raise it to distil.")
        return
    if recipe.provides(ROLLOUTS) and options["kd_ratio"] < 1:
        yield OptionError(
            "kd_ratio", "is below 1, so the rest of the loss would teach the model its own samples. Set it to 1."
        )
    if recipe.provides(ROLLOUTS) and options["top_k"]:
        yield OptionError(
            "top_k", "asks the teacher before step 1, when `rollouts` has sampled nothing yet. Remove it."
        )
    teacher = recipe.models[TEACHER]
    if any(own.provides(trait) for own in (recipe, teacher) for trait in (CLASSIFIER, DENOISER)):
        yield OptionError("", "compares two models' next tokens, so both must be causal language models.")
    has_images = "dataset" in recipe.specs and any(IMAGES in own.traits for own in recipe.specs["dataset"].family)
    if has_images and not teacher.provides(SEES_IMAGES):
        remedy = "Set models.teacher._target_ to recipe_components.models.VisionLanguageModel."
        yield OptionError("", f"has examples with images, which models.teacher would not see. {remedy}")
    if options["top_k"] and has_images:
        yield OptionError(
            "top_k", "finds an example in the cache by its tokens, which say nothing of images. Remove it."
        )
    if options["top_k"] and (spec := teacher.specs.get("model")) and not spec.info.identify and spec.instance is None:
        problem = f"cannot tell when the weights of {spec.target_name} change, so its cache could go stale"
        yield OptionError("top_k", f"{problem}. Remove top_k, or name a teacher by its files.")


def check_models(options: Mapping[str, Any], recipe: Recipe, tokenizer: Any, data: Any) -> None:
    if not options["kd_ratio"]:
        return
    require_same_tokenizer(
        recipe, TEACHER, tokenizer, with_template=data is None or bool(DatasetInfo(data).stop_tokens)
    )
    sampled = recipe.options_of(ROLLOUTS).get("max_new_tokens", 0)
    _require_positions(recipe.models[TEACHER].specs["model"], longest_in(data), sampled)
    if (new := unlearned_texts(tokenizer)) and not recipe.models[TEACHER].options_of(ADAPTER).get("adapter_path"):
        log.warning(f"objective: models.teacher has never seen the token {new[0]!r}, so only the labels can teach it.")


def _require_positions(teacher: Spec, given: int, sampled: int) -> None:
    context = teacher.info.context_length and teacher.info.context_length(teacher.settings)
    if context and (longest := given + sampled) > context.tokens:
        problem = f"was made for {context.tokens:,} tokens, and an example has {longest:,}"
        remedy = "Lower rollouts.max_new_tokens" if sampled else f"Set dataset.max_length to {context.tokens}"
        message = teacher.place(OptionError("", f"{problem}. {remedy}."))
        if context.is_strict:
            raise RecipeError(message)
        log.warning(message)


def require_rows(teacher: Teacher, student_rows: int, tokenizer: Any, recipe: Recipe) -> None:
    """Refuse a head that lacks more than padding rows, which shows even if the teacher comes with no tokenizer."""
    if isinstance(tokenizer, Sized) and teacher.vocabulary < (known := min(len(tokenizer), student_rows)):
        problem = f"predicts {teacher.vocabulary:,} tokens, and the run's tokenizer has {known:,}"
        complaint = f"{problem}. Name a model with the same tokenizer."
        raise RecipeError(recipe.models[TEACHER].specs["model"].place(OptionError("", complaint)))
