"""The routers of a mixture of experts."""

from torch import Tensor, nn

from recipe_components.models.names import stock_name

# Before a router's name, the key of a step's sum: the tokens that went to each of its experts.
LOAD = "num_routed/"


def find_routers(model: nn.Module) -> dict[str, nn.Module]:
    return {
        stock_name(name): module
        for name, module in model.named_modules()
        if type(module).__name__.endswith("Router") and hasattr(module, "top_k")
    }


def bias_of(router: nn.Module) -> Tensor | None:
    """Return what is added to the scores only to choose by, as in DeepSeek-V3. No gradient reaches it."""
    return router._buffers.get("e_score_correction_bias")
