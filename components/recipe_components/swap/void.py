"""The options of swap that another setting leaves without effect."""

from recipe_components.traits import FROZEN
from recipe_engine import Void

VOID_OPTIONS = (
    Void(
        "working_dir",
        when=lambda options, recipe: (
            options["store"] == "host" and not (options["offload_activations"] or options["memory"])
        ),
        reason="when store is host. Remove it, or set store: disk.",
    ),
    Void(
        "resident_embeddings",
        when=lambda options, recipe: not recipe.provides(FROZEN),
        reason="in training, since the embedding and the head are not frozen. Remove it.",
    ),
    Void(
        "offload_activations",
        "microbatches",
        when=lambda options, recipe: recipe.is_of_frozen_model,
        reason="on a model that is not trained. Remove it.",
    ),
    Void(
        "nvtx",
        when=lambda options, recipe: recipe.device in ("cpu", "mps"),
        reason="unless the device is cuda. Remove it.",
    ),
)
