"""The model's arithmetic per second, and its share of what the device could do."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from recipe_components.diagnostics.base import Diagnostic
from recipe_components.models.blocks import find_blocks, weight_counts
from recipe_components.models.info import head_of, text_config
from recipe_engine import BaseRecipe

log = logging.getLogger(__name__)

# NVIDIA's rates for dense 16-bit matmuls that add up in fp32. The first that a GPU's name has is taken.
_PEAK_TFLOPS = {"B200": 2250, "H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_PEAK_TFLOPS |= {"L40S": 362, "L40": 181, "L4": 121, "V100": 125, "T4": 65, "RTX 4090": 165, "RTX 3090": 71}


class FlopCounter:
    """Counts the blocks' matmuls as they pass forward.

    Attributes:
        total: Of the forward passes so far, and of the backward passes that they call for.
        forward: Of the forward passes alone.
        head: The weights that a label token is multiplied by, and how many of those are trained.
    """

    def __init__(self, model: Any) -> None:
        self.chosen_experts = getattr(text_config(model), "num_experts_per_tok", None)
        self.blocks = {block: self._sizes(block) for block in find_blocks(model).values()}
        self.head = self._sizes(head) if (head := head_of(model)) is not None else (0.0, 0.0)
        self.total = self.forward = 0.0

    def _sizes(self, module: nn.Module) -> tuple[float, float]:
        """The weights that a position is multiplied by, and how many of those are trained."""
        used, trained, counts = 0.0, 0.0, weight_counts(module)
        for name, weight in module.named_parameters():
            if (weight.ndim > 1 or weight.dtype is torch.uint8) and ".original_module." not in f".{name}":
                share = self.chosen_experts / len(weight) if self.chosen_experts and weight.ndim == 3 else 1
                used += share * counts[weight]
                trained += share * weight.numel() * weight.requires_grad
        return used, trained

    def of_head(self, label_tokens: float) -> float:
        return label_tokens * (4 * self.head[0] + 2 * self.head[1])

    @contextmanager
    def counting(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for block in self.blocks:
                hooks.enter_context(block.register_forward_hook(self._count, with_kwargs=True))
            yield

    def _count(self, block: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        states = next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        has_backward = any(getattr(leaf, "requires_grad", False) for leaf in tree_leaves(output))
        (used, trained), positions = self.blocks[block], states.shape[:-1].numel()
        pairs = positions * states.shape[-2]
        if layout := kwargs.get("example_layout"):
            pairs = sum((segment.stop - segment.start) * segment.example_length for segment in layout.segments)
        in_matrices, in_attention = 2 * positions * used, 4 * pairs * _attention_width(block, states)
        self.forward += in_matrices + in_attention
        self.total += in_matrices * (1 + has_backward) + 2 * positions * trained + in_attention * (1 + 2 * has_backward)


class Flops(Diagnostic):
    """Counts the matmuls of the blocks and the head, as PaLM's MFU does: all of attention's square, no recomputation.

    A matrix costs 2 for each weight and position, 2 more if a gradient passes through it, and 2 more if it is trained.

    Args:
        peak_tflops: Of one rank's device. By default that of a known NVIDIA GPU in 16 bits; for any other, MFU is null.
        options: Those of `Diagnostic`.
    """

    name = "flops"
    watches_groups = True

    def __init__(self, model: Any, peak_tflops: PositiveFloat | None = None, **options: Any) -> None:
        super().__init__(**options)
        is_known = self.mesh.device.type == "cuda" and self.mesh.precision != "fp32"
        gpu = torch.cuda.get_device_name(self.mesh.device) if is_known else ""
        self.peak = peak_tflops or next(
            (peak for name, peak in _PEAK_TFLOPS.items() if f" {name} " in f" {gpu} ".replace("-", " ")), None
        )
        if not self.peak:
            log.warning("The peak of this device is not known in this precision, so MFU is null. Set peak_tflops.")
        self.counter = FlopCounter(model)

    def begin(self, run: BaseRecipe) -> None:
        self.counter.total = 0.0

    def watching(self, run: BaseRecipe) -> AbstractContextManager[None]:
        return self.counter.counting()

    def metrics(self, run: BaseRecipe) -> dict[str, Any] | None:
        ranks = self.mesh.step_ranks
        # The step's count of label tokens is that of all its ranks, so one counts the head: the last has it.
        of_head = self.counter.of_head(run.metrics.count) if ranks.rank == ranks.count - 1 else 0
        own = self.counter.total / self.mesh.size("tp") + of_head, self.clock() - run.metrics.started
        counts, seconds = zip(*ranks.gather(own), strict=True)
        rate = sum(counts) / max(seconds) / ranks.count / 1e12
        metrics = {"flops": round(sum(counts)), "tflops_per_rank": rate, "mfu": rate / self.peak if self.peak else None}
        return metrics if ranks.is_first else None


def _attention_width(block: nn.Module, states: Tensor) -> int:
    """Return the width of all attention heads together, which need not be the model's."""
    queries = (module for name, module in block.named_modules() if name.endswith(("q_proj", "to_q")))
    return getattr(next(queries, None), "out_features", states.shape[-1])
