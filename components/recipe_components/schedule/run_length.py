"""How many steps a run takes."""

import logging
import math

from recipe_components.schedule.step_sizes import StepSizes
from recipe_engine import ENDLESS, Loader, OptionError
from recipe_engine.declarations import DatasetInfo, LoaderInfo

log = logging.getLogger(__name__)


def total_steps(
    dataloader: Loader, sizes: StepSizes, max_steps: int | None, num_epochs: int | None, max_tokens: int | None
) -> int:
    """Return the first of the limits that is reached. Skipped data is a part of its epoch, but its tokens are not."""
    if len(dataloader) == ENDLESS and (num_epochs or not max_steps):
        raise OptionError("", "needs max_steps and no num_epochs, because a stream's length is not known.")
    if len(dataloader) == ENDLESS and sizes.repeats > 1:
        raise OptionError("updates_per_batch", "does not work on a stream, which cannot go back. Remove it.")
    limits = [max_steps] if max_steps else []
    if max_tokens:
        limits.append(sizes.steps_to_train_on(_examples_for(max_tokens, dataloader)))
    if num_epochs or not limits:
        limits.append(sizes.steps_for((num_epochs or 1) * len(dataloader)))
    if not (total := min(limits)):
        raise OptionError("skip_steps", "leaves no data to train on. Shorten the range, or raise num_epochs.")
    if sizes.batch_of(total) < len(sizes.ends):
        log.warning(
            f"The batch size's ramp takes {(len(sizes.ends) - 1) * sizes.repeats} steps, so this run never ends it."
        )
    return total


def _examples_for(tokens: int, dataloader: Loader) -> int:
    loader = LoaderInfo(dataloader)
    if not (each := DatasetInfo(loader.dataset).sequence_length) or loader.unit == "packs":
        remedy = "Use PretrainingDataset with no pack_length, or set max_steps."
        raise OptionError("max_tokens", f"needs examples that all teach as many tokens. {remedy}")
    return math.ceil(tokens / each)
