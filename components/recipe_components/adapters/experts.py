"""LoRA on fused experts, at the cost of the tokens that reach each. peft's own layer rebuilds every expert's weight."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from recipe_components.models.experts import Groups, can_run, grouped_product, take_over

# The grouped kernel needs rows of a multiple of 16 bytes.
_RANK_STEP = 8


def adapt_by_token(layer: Any) -> bool:
    """Add a parameter's update to the products of its experts, if it is a stack of some that we can run."""
    # peft takes any parameter that is no stack for that of one expert.
    if layer.num_experts == 1 or not can_run(base := layer.get_base_layer()):
        return False
    experts = take_over(base)
    # peft takes a stack to be outputs x inputs unless the module says otherwise, and Llama 4's does not say.
    is_reversed = experts.is_transposed != getattr(base, "is_transposed", False)
    experts.updates[layer.parameter_name] = partial(_update, layer, is_reversed)
    layer.forward = layer.base_layer.__call__
    return True


def _update(layer: Any, is_reversed: bool, rows: Tensor, groups: Groups) -> Tensor | None:
    total = None
    for name in () if layer.disable_adapters else (own for own in layer.active_adapters if own in layer.lora_A):
        a, b, count = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.num_experts
        here, spare = slice(groups.first, groups.first + len(groups.counts)), -layer.r[name] % _RANK_STEP
        # In peft's files, A has each expert's rows together, and B has the experts' columns interleaved.
        a = a.view(count, -1, a.shape[1])[here].mT
        b = b.view(len(b), -1, count)[:, :, here].permute(2, 1, 0)
        down, up = (b.mT, a.mT) if is_reversed else (a, b)
        if spare:
            down, up = F.pad(down, (0, spare)), F.pad(up, (0, 0, 0, spare))
        down, up = down.mT.to(rows.dtype).contiguous().mT, up.to(rows.dtype).contiguous()
        narrow = grouped_product(layer.lora_dropout[name](rows), down, groups) * layer.scaling[name]
        update = grouped_product(narrow, up, groups)
        total = update if total is None else total + update
    return total
