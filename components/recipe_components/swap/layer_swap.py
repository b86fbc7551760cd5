"""The transform that ties a model's blocks to the window."""

import logging
from collections import Counter
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from pydantic import NonNegativeInt
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from recipe_components.models.blocks import find_blocks
from recipe_components.models.names import stock_name
from recipe_components.models.placement import mark_offloaded, materialize
from recipe_components.models.tensor_files import StoredTensor, WorkingFile
from recipe_components.models.weights import Weights
from recipe_components.swap.backends import backend_for
from recipe_components.swap.heap import HeapTrimmer
from recipe_components.swap.window import SwappedWeight, Usage, Window
from recipe_engine.errors import OptionError
from recipe_engine.mesh import Mesh
from recipe_engine.protocols import Callback, Stage, Transform
from recipe_engine.recipe import BaseRecipe

log = logging.getLogger(__name__)


class LayerSwap(Transform, Callback):
    """Keep the frozen weights of only a few blocks in memory, and read the others from disk as they are needed.

    The result is the same, bit for bit, as without it.

    Args:
        prefetch: How many blocks are read ahead while one computes. One more than this are in memory.
        working_dir: Where to keep weights that are not in a safetensors file as the model uses them. By default,
            the run's folder.
    """

    stage = Stage.PLACE
    needs: ClassVar = {
        "frozen weights": "only those are swapped. Add `peft` or `transforms.freeze`, or use --swap null."
    }

    def __init__(
        self,
        mesh: Mesh,
        weights: Weights | None,
        output_dir: Path,
        prefetch: NonNegativeInt = 2,
        working_dir: Path | None = None,
    ) -> None:
        self.device = mesh.device
        self.weights = weights
        self.prefetch = prefetch
        self.heap = HeapTrimmer()
        self.working_dir = (working_dir or output_dir).expanduser()

    def apply(self, model: nn.Module) -> nn.Module:
        frozen = _frozen_by_block(model)
        if not frozen:
            raise OptionError("", "has nothing to do, because no block has frozen weights. Use --swap null.")
        blocks = [[self._offload(name, weight) for name, weight in own.items()] for own in frozen.values()]
        self.window = Window(blocks, self.prefetch, backend_for(self.device), self.device)
        for index, block in enumerate(frozen):
            block.register_forward_pre_hook(partial(self._before_forward, index), prepend=True)
            block.register_forward_hook(partial(self._after_forward, index), with_kwargs=True)
        whole = sum(weight.parameter.nbytes for block in blocks for weight in block)
        log.info(
            f"swap: {len(self.window.slots)} of {len(blocks)} blocks are in memory at a time, "
            f"{self.window.nbytes / 2**20:,.0f} MiB in place of {whole / 2**20:,.0f}."
        )
        return model

    def _offload(self, name: str, parameter: nn.Parameter) -> SwappedWeight:
        stored = self._store(stock_name(name), parameter)
        # Any use of a weight whose block is out gives NaN, which stops the run, rather than another block's numbers.
        placeholder = torch.full((), torch.nan, dtype=parameter.dtype, device=self.device).expand(parameter.shape)
        materialize(parameter, placeholder)
        mark_offloaded(parameter, stored.read)
        return SwappedWeight(parameter, stored, placeholder)

    def _store(self, name: str, parameter: nn.Parameter) -> StoredTensor:
        if not parameter.is_meta:
            return self._working_file.append(parameter)
        assert self.weights is not None
        return self.weights.locate(name) or self._working_file.append(self.weights.read(name).to(parameter.dtype))

    @cached_property
    def _working_file(self) -> WorkingFile:
        try:
            self.working_dir.mkdir(parents=True, exist_ok=True)
            return WorkingFile(self.working_dir)
        except OSError as error:
            raise OptionError("working_dir", f"cannot be written to: {error.strerror}.") from error

    def _enter(self, index: int, direction: int) -> None:
        self.heap.trim_if_grown()
        self.window.acquire(index, direction)

    def _before_forward(self, index: int, block: nn.Module, args: Any) -> None:
        self._enter(index, 1)

    def _after_forward(self, index: int, block: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        # Hooks on tensors, because recomputation runs a block again without firing its module hooks. An input that
        # is handed through gets its gradient during an earlier block's turn, so it must not call this one back.
        inputs = {id(leaf) for leaf in tree_leaves((args, kwargs))}
        for leaf in tree_leaves(output):
            if isinstance(leaf, Tensor) and leaf.grad_fn is not None and id(leaf) not in inputs:
                leaf.register_hook(lambda gradient: self._enter(index, -1))

    def before_step(self, run: BaseRecipe) -> None:
        self.window.usage = Usage()

    def after_step(self, run: BaseRecipe) -> None:
        usage = self.window.usage
        hit_rate = usage.hits / max(usage.hits + usage.misses, 1)
        run.metrics.record(
            {"swap/hit_rate": hit_rate, "swap/stall_s": usage.stall_seconds, "swap/read_bytes": usage.read_bytes}
        )

    def on_close(self, run: BaseRecipe) -> None:
        self.window.drain()


def _frozen_by_block(model: nn.Module) -> dict[nn.Module, dict[str, nn.Parameter]]:
    """Each block's frozen weights. One that is shared with anything else stays in memory."""
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    by_block = {
        block: {
            name: parameter
            for name, parameter in block.named_parameters(prefix)
            if not parameter.requires_grad and parameter.is_floating_point() and uses[parameter] == 1
            if ".lora_" not in name  # A frozen adapter has no value yet, and is small.
        }
        for prefix, block in find_blocks(model).items()
    }
    return {block: own for block, own in by_block.items() if own}
