"""What an adapter reaches in a model, for the report before step 1."""

from collections import Counter, defaultdict

from torch import nn

from recipe_components.adapters.merging import adapted_weights
from recipe_components.adapters.targets import kind_of
from recipe_components.models.blocks import weight_counts
from recipe_components.models.names import stock_name

_LARGE = 0.01


def coverage_of(model: nn.Module) -> dict[str, str]:
    """Name the kinds of layer that are adapted, and those that are frozen and hold 1% of the weights or more."""
    adapted, counts, frozen = adapted_weights(model), weight_counts(model), Counter[str]()
    if not adapted:
        return {}
    by_rank: dict[int, dict[str, None]] = defaultdict(dict)
    for name, layers in adapted.items():
        by_rank[max(layers[0].r.values())][kind_of(name)] = None
    total = 0
    for name, parameter in model.named_parameters():
        total += 0 if ".lora_" in name else counts[parameter]
        if not parameter.requires_grad and stock_name(name) not in adapted and ".original_module." not in name:
            frozen[kind_of(stock_name(name))] += counts[parameter]
    large = [f"{kind} ({count / total:.0%})" for kind, count in frozen.most_common() if count >= _LARGE * total]
    return {
        "adapted": "; ".join(f"{', '.join(kinds)} at rank {rank}" for rank, kinds in by_rank.items()),
        "not adapted": ", ".join(large) or "nothing large",
    }
