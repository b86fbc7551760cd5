"""torch.compile, block by block."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import nn

from recipe_components.models.blocks import find_blocks
from recipe_components.models.recompute import Recomputed
from recipe_components.traits import COMPILED, RECOMPUTED
from recipe_engine import BaseRecipe, Callback, OptionError, Purpose, Recipe, Stage, TrainingError, Transform, Void
from recipe_engine.errors import first_line, suggest


class Compile(Transform, Callback):
    """Compile the repeated block once, for inputs of any length. Validation and generation are not compiled.

    Args:
        backend: One of torch's. On a CPU, `inductor` needs a C++ compiler.
        mode: torch's modes, except those with CUDA graphs, which need inputs of one length.
    """

    stage = Stage.COMPILE
    purposes = (Purpose.TRAIN,)
    provides = (COMPILED,)
    void_options = (
        Void(
            "mode",
            when=lambda options, recipe: options["backend"] != "inductor",
            reason="unless backend is inductor. Remove it.",
        ),
    )

    def __init__(
        self, backend: str = "inductor", mode: Literal["default", "max-autotune-no-cudagraphs"] = "default"
    ) -> None:
        if backend not in (known := torch.compiler.list_backends(exclude_tags=())):
            raise OptionError("backend", f"is not one of torch's.{suggest(backend, known, 'Use inductor.')}")
        self.options = {"backend": backend} | ({"mode": mode} if backend == "inductor" else {})

    def apply(self, model: nn.Module) -> nn.Module:
        self.blocks = list(find_blocks(model).values())
        return model

    def on_start(self, run: BaseRecipe) -> None:
        """Compile only now, or the objective's trials would each be compiled too."""
        for block in self.blocks:
            # Inside the recomputation: from outside, the break at attention would leave the whole block uncompiled.
            holder = block.forward if isinstance(block.forward, Recomputed) else block
            holder.forward = self._compiled(holder.forward)

    def _compiled(self, usual: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(usual, dynamic=True, **self.options)  # type: ignore[call-overload]

        def forward(*args: Any, **kwargs: Any) -> Any:
            try:
                return (compiled if torch.is_grad_enabled() else usual)(*args, **kwargs)
            except torch._dynamo.exc.TorchDynamoException as error:
                raise TrainingError(f"A block cannot be compiled: {first_line(error)}. Use --compile null.") from error

        return forward

    @staticmethod
    def check_options(options: Mapping[str, Any], recipe: Recipe) -> Iterator[OptionError]:
        if recipe.options_of(RECOMPUTED).get("modules"):
            yield OptionError("", "needs blocks that are recomputed whole. Remove activation_checkpointing.modules.")
