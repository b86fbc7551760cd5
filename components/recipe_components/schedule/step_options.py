"""What `check` says of the step scheduler's options, and which of them may change on resume."""

from collections.abc import Iterator, Mapping
from typing import Any

from recipe_components.schedule.skips import Skips
from recipe_engine import OptionError, Recipe
from recipe_engine.errors import NoEffect, suggest

FREE_ON_RESUME = (
    "local_batch_size",
    "local_batch_tokens",
    "max_steps",
    "num_epochs",
    "max_tokens",
    "max_steps_this_run",
    "val_every_steps",
    "val_every_epochs",
    "ckpt_every_steps",
    "ckpt_every_epochs",
    "ckpt_every_minutes",
    "val_batch_size",
    "skip_steps",  # The scheduler itself refuses a change to the steps that are taken.
)


def check_step_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
    if (ramp := options["batch_size_ramp"]) and ramp.start >= options["global_batch_size"]:
        yield OptionError("batch_size_ramp.start", "must be below global_batch_size, where the ramp finishes.")
    if options.get("local_batch_tokens") and options["local_batch_size"] != "auto":
        yield NoEffect("local_batch_tokens", "has no effect unless local_batch_size is auto. Remove one of the two.")
    try:
        Skips(options.get("skip_steps"))
    except OptionError as error:
        yield error
    for option in ("skip_steps", "max_tokens") if options.get("updates_per_batch", 1) > 1 else ():
        if options.get(option):
            yield OptionError(option, "counts one step for each batch, so it cannot be used with updates_per_batch.")
    slots = recipe.validated_slots
    for name in options["val_batch_size"] if isinstance(options["val_batch_size"], dict) else ():
        if name not in slots:
            hint = suggest(name, slots, f"The recipe has {', '.join(slots) or 'none'}.")
            yield OptionError(f"val_batch_size.{name}", f"names no validation set.{hint}")
    for option in ("ckpt_every_steps", "ckpt_every_epochs", "ckpt_every_minutes"):
        if options.get(option) and "checkpoint" in recipe.turned_off:
            yield NoEffect(option, "has no effect, since checkpoint is null. Remove one of the two.")
    for option in ("val_every_steps", "val_every_epochs", "val_batch_size"):
        if options.get(option) and not slots:
            remedy = "Add validation_dataset or dataset.validation_fraction, or remove this."
            yield NoEffect(option, f"has no effect without a validation set. {remedy}")
