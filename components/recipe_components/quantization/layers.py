"""Which layers are quantized."""

from collections.abc import Sequence

from torch import nn

from recipe_components.models.blocks import find_blocks
from recipe_components.models.parts import select_in
from recipe_components.traits import FAKE_QUANTIZED, FLOAT8, QUANTIZED
from recipe_engine import OptionError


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
        raise OptionError("", f"works on the nn.Linear layers of blocks, and this {type(model).__name__} leaves none.")
    return [layers for layers in found if layers]
