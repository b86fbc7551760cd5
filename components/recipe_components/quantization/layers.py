"""Which layers are quantized."""

import logging
from collections.abc import Sequence

from torch import nn

from recipe_components.models.blocks import find_blocks
from recipe_components.models.experts import expert_stacks
from recipe_components.models.names import matches
from recipe_components.models.packed_layers import packable_weights
from recipe_components.models.parts import lies_in, select_in
from recipe_components.traits import FAKE_QUANTIZED, FLOAT8, QUANTIZED
from recipe_engine import OptionError

log = logging.getLogger(__name__)


def conflicts_of(trait: str) -> dict[str, str]:
    """Return the other two kinds of quantization, each of which wants the same layers for itself."""
    others = (own for own in (QUANTIZED, FAKE_QUANTIZED, FLOAT8) if own != trait)
    return dict.fromkeys(others, "both would replace the same layers. Keep one.")


def layers_by_block(model: nn.Module, exclude: Sequence[str] | None) -> list[dict[str, nn.Linear]]:
    """The plain linear layers of each block, by name. So the head, the embedding and fused experts are left alone."""
    excluded = set(select_in(model, exclude, dict(model.named_modules()), "exclude_modules") if exclude else ())
    found = [
        {
            name: layer
            for name, layer in block.named_modules(prefix=prefix)
            if type(layer) is nn.Linear and name not in excluded
        }
        for prefix, block in find_blocks(model).items()
    ]
    if not any(found):
        raise no_layers_in(model)
    return [layers for layers in found if layers]


def weights_by_block(
    model: nn.Module, exclude: Sequence[str] | None, trained_whole: Sequence[str]
) -> list[dict[str, nn.Parameter]]:
    """Return the weights of each block that can be held packed, by name."""
    names = [*dict(model.named_modules()), *expert_stacks(model)]
    excluded = select_in(model, exclude, names, "exclude_modules") if exclude else []
    # A model may cast the inputs of those that it keeps wide to their weight's type, which would be bytes.
    spared = [*trained_whole, *(getattr(model, "_keep_in_fp32_modules", None) or ())]

    def is_chosen(name: str) -> bool:
        return not lies_in(name, excluded) and not any(matches(own, name.removesuffix(".weight")) for own in spared)

    found = (packable_weights(block, prefix) for prefix, block in find_blocks(model).items())
    return [{name: weight for name, weight in own.items() if is_chosen(name)} for own in found]


def no_layers_in(model: nn.Module) -> OptionError:
    return OptionError("", f"works on the nn.Linear layers of blocks, and this {type(model).__name__} leaves none.")


def log_packing(subject: str, share: float, kind: str, nbytes: int) -> None:
    log.info(f"{subject}: {share:.0%} of the weights are {kind}, in {nbytes / 2**20:,.0f} MiB.")
