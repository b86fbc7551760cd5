"""Has a run's optimizer update swapped weights in the store."""

import logging
from collections.abc import Sequence
from typing import Any

from torch import nn

from recipe_components.swap.placeholders import Scratch
from recipe_components.swap.rules import NOT_ALONE
from recipe_components.swap.store import Store, size_text
from recipe_components.swap.updates import StoredUpdates, state_per_weight, updates_each_alone
from recipe_components.swap.window import Window
from recipe_engine import BaseRecipe, OptionError

log = logging.getLogger(__name__)


def start_updates(
    run: BaseRecipe, trained: Sequence[nn.Parameter], window: Window, store: Store, scratch: Scratch
) -> None:
    if not updates_each_alone(type(run.optimizer)):
        raise OptionError("", NOT_ALONE)
    nbytes, states = sum(parameter.nbytes for parameter in trained), state_per_weight(run.optimizer)
    store.require_room(round(nbytes * (1 + states)), "the gradients and the optimizer's state")
    updates = StoredUpdates(trained, run.optimizer, store, scratch)
    blocks = enumerate(window.blocks)
    changing = {index for index, block in blocks if any(item.parameter.requires_grad for item in block.weights)}

    def before_optimizer(*arguments: Any) -> None:
        window.forget(changing)  # Or the blocks in memory would go on with their old weights.
        updates.step()

    run.optimizer.register_step_pre_hook(before_optimizer)
    if store.kind == "disk":
        log.info(
            f"swap: each step writes {size_text(nbytes * (1 + states))} to {store.folder}, "
            f"and {size_text(nbytes)} more for each group of micro-batches. That wears an SSD."
        )
