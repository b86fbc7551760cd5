"""What is known of a target that does not declare it: from its slot, its library, or the usual name of an option."""

import inspect
from collections.abc import Iterator
from pathlib import Path

import torch

from recipe_components.traits import ADAPTER, BUCKETS, COMPILED, FROZEN, RECOMPUTED, RESULT, ROLLOUTS, SWAPPED
from recipe_engine import BaseRecipe, OptionError, Recipe
from recipe_engine.config.spec import Spec
from recipe_engine.config.traits import COMPENSATED, HOLDS_OUT, LOCAL_STEPS, SPLIT_MODEL

_OF_SLOTS = {
    "peft": ADAPTER,
    "activation_checkpointing": RECOMPUTED,
    "compile": COMPILED,
    "swap": SWAPPED,
    "rollouts": ROLLOUTS,
}
_OF_OPTIONS = {"kahan_sum": COMPENSATED, "validation_fraction": HOLDS_OUT, "validation_tokens": HOLDS_OUT}
_NEED_WHOLE_WEIGHTS = ("bitsandbytes", "pytorch_optimizer")


def traits_of(spec: Spec) -> Iterator[str]:
    yield from (trait for slot, trait in _OF_SLOTS.items() if spec.path == slot)
    yield from (trait for option, trait in _OF_OPTIONS.items() if spec.options.get(option))
    if spec.path.startswith("models."):
        yield FROZEN


def conflicts_of(spec: Spec) -> dict[str, str]:
    library = str(getattr(spec.kind, "__module__", "")).partition(".")[0]
    reason = f"the optimizers of {library} need all weights whole. Use dp_replicate_size."
    return {SPLIT_MODEL: reason} if library in _NEED_WHOLE_WEIGHTS else {}


def check_options(spec: Spec, recipe: Recipe) -> Iterator[OptionError]:
    """Refuse other libraries' optimizers that cannot work, unless the loop or the model is the user's own."""
    if spec.path != "optimizer" or not all(slot in recipe.specs for slot in ("recipe", "model")):
        return
    step = getattr(spec.kind, "step", None)
    closure = inspect.signature(step).parameters.get("closure") if inspect.isfunction(step) else None
    if closure and closure.default is closure.empty and recipe.specs["recipe"].kind is BaseRecipe:
        problem = f"cannot be {spec.target_name}, which computes the loss again within a step."
        yield OptionError("_target_", f"{problem} Use torch.optim.AdamW, or write a `recipe` that passes it a closure.")
    if spec.kind is torch.optim.SparseAdam and recipe.specs["model"].target_name.startswith(f"{__package__}."):
        yield OptionError("_target_", "cannot be SparseAdam, which takes only sparse gradients. Use torch.optim.AdamW.")


def check_device(spec: Spec, device: str) -> Iterator[OptionError]:
    """Refuse what other libraries' components are known to need, and a Mac's GPU lacks."""
    module, name = (str(getattr(spec.kind, key, "")) for key in ("__module__", "__name__"))
    if device != "mps":
        return
    remedy = "Use torch.optim.AdamW, an optimizer with a smaller state such as torch.optim.Adafactor, or --device cpu."
    if module.startswith("bitsandbytes.optim") and ("8bit" in name or spec.settings.get("optim_bits") == 8):
        yield OptionError("", f"cannot run on mps, where bitsandbytes has no kernel for a state in 8 bits. {remedy}")
    elif module.startswith("bitsandbytes.optim") and ("Paged" in name or spec.settings.get("is_paged")):
        yield OptionError("", f"cannot run on mps, since it pages its state through CUDA. {remedy}")
    elif module.startswith("torchao.optim") and "Fp8" in name:
        yield OptionError("", f"cannot run on mps, which has no float8. {remedy}")
    for option in (option for option, value in spec.settings.items() if value is torch.float64):
        yield OptionError(
            option, "cannot be float64 on mps, which has none. Name another _target_, or use --device cpu."
        )


def round_length(recipe: Recipe) -> int | None:
    """Return how many steps the replicas take apart, if they do."""
    return recipe.options_of(LOCAL_STEPS).get("inner_steps")


def memory_remedies(recipe: Recipe) -> Iterator[str]:
    """Yield the settings under which a run that has run out of memory would need less."""
    if recipe.options_of(SWAPPED).get("memory"):
        yield "a lower --swap.memory"
    else:
        yield "--swap.memory SIZE, such as 4GiB: it finds settings that fit, or names the smallest size that can"
    if recipe.specs["step_scheduler"].settings.get("local_batch_size", 1) != 1 and not recipe.provides(BUCKETS):
        yield "--step_scheduler.local_batch_size 1"
    if not recipe.provides(RECOMPUTED):
        yield "--activation_checkpointing true"
    yield "in a new run, a lower --dataset.max_length" + ("" if recipe.provides(ADAPTER) else ", or --peft true")


def lacks_result(recipe: Recipe, folder: Path) -> bool:
    """Tell whether the recipe writes model/, and the run in that folder has no weights there."""
    weights = (path for pattern in ("*.safetensors", "*.bin") for path in (folder / "model").rglob(pattern))
    return recipe.provides(RESULT) and not any(weights)


def is_noise(library: str, message: str) -> bool:
    """Tell whether a library's message is only about kernels or widgets that we never use, or a task's defaults."""
    if library == "lm_eval":
        return "is not. using default" in message
    if "IProgress not found" in message:
        return True
    return library in ("torchao", "bitsandbytes") and ("Failed to load" in message or "no triton" in message)
