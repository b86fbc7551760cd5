"""Faster layers, and the process's settings for the length of a run."""

import logging
import math
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import nn

from recipe_components.kernels import fusion
from recipe_components.kernels.gated_mlp import fused_mlp
from recipe_components.kernels.lora import lean_lora
from recipe_components.kernels.mlp_tiles import TILE_TOKENS, MLPTiles
from recipe_components.kernels.norm import lean_norm
from recipe_components.kernels.rope import fused_rope
from recipe_components.models.heap import treat_freed_memory
from recipe_components.models.recompute import Recomputed
from recipe_components.traits import COMPILED, FLOAT8, QUANTIZED, RECOMPUTED, SWAPPED
from recipe_engine import BaseRecipe, Callback, Mesh, Purpose, Recipe, Stage, Transform, Void

log = logging.getLogger(__name__)

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


class Kernels(Transform, Callback):
    """How the arithmetic is carried out. The process's settings are put back when the run ends.

    Args:
        lean_layers: Run LoRA layers and RMS norms as single operations, and on CUDA also RoPE and an MLP's gating.
            Take a long row through an MLP in tiles. The mathematics is the same.
        keep_freed_memory: On Linux and a CPU, reuse freed memory rather than handing it back, which is faster and
            raises the peak. By default it is kept, unless blocks are recomputed, sharded or quantized.
        num_threads: For CPU arithmetic. By default torch's choice, but no more than a container's quota allows.
        tf32: Let CUDA round the inputs of fp32 matmuls to 10 bits, which is several times faster.
        deterministic: Use only kernels that give the same bits every time. Those on a CPU do already.
    """

    stage = Stage.COMPILE
    purposes = (Purpose.TRAIN, Purpose.MEASURE)
    void_options = (
        Void(
            "lean_layers",
            when=lambda options, recipe: recipe.provides(COMPILED),
            reason="on compiled blocks, which never have them. Remove it.",
        ),
        Void(
            "keep_freed_memory",
            when=lambda options, recipe: recipe.options_of(SWAPPED).get("memory"),
            reason="under swap.memory, which always hands freed memory back. Remove it.",
        ),
        Void(
            "keep_freed_memory",
            when=lambda options, recipe: recipe.device not in ("auto", "cpu"),
            reason="unless the device is a CPU. Remove it.",
        ),
    )

    def __init__(
        self,
        mesh: Mesh,
        recipe: Recipe,
        lean_layers: bool = True,
        keep_freed_memory: bool | None = None,
        num_threads: PositiveInt | None = None,
        tf32: bool = False,
        deterministic: bool = False,
    ) -> None:
        # The compiler fuses these layers itself, and would compile anew for each one that has its own forward.
        self.lean_layers = lean_layers and not recipe.provides(COMPILED)
        self.fuses = mesh.device.type in fusion.FUSING_DEVICES
        self.tiles = MLPTiles(TILE_TOKENS[mesh.device.type], recipe.options_of(SWAPPED).get("memory") is not None)
        # float8 takes its scales from all the tokens at once.
        self.has_tiles, self.is_restored = self.lean_layers and not recipe.provides(FLOAT8), False
        self.keep_freed_memory = keep_freed_memory
        self.heap_policy = heap_policy(recipe, mesh, keep_freed_memory)
        self.num_threads = num_threads
        self.tf32 = tf32
        self.deterministic = deterministic
        self.undo = ExitStack()
        if tf32 and mesh.device.type != "cuda":
            log.warning(f"kernels.tf32 has no effect on {mesh.device}.")
        if deterministic:  # cuBLAS reads this once, at its first use.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    def apply(self, model: nn.Module) -> nn.Module:
        if self.heap_policy == "return":  # Already, or loading would leave holes that later tensors settle in.
            treat_freed_memory("return")
        for module in model.modules() if self.lean_layers else ():
            if forward := lean_lora(module) or lean_norm(module):
                module.forward = forward
            elif self.fuses:
                _fuse(module)
            if self.has_tiles:
                self.tiles.install(module)
        return model

    def on_start(self, run: BaseRecipe) -> None:
        if run.step and not self.is_restored:  # Release 0.1.0 began the run, which goes on with whole rows.
            self.tiles.is_on = False
        if self.heap_policy:
            treat_freed_memory(self.heap_policy)
            self.undo.callback(treat_freed_memory, "usual")
        if (threads := self.num_threads or threads_within_quota()) != torch.get_num_threads():
            self.undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if self.tf32:
            matmul = torch.backends.cuda.matmul
            self.undo.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)
            matmul.allow_tf32 = True
        if self.deterministic and not torch.are_deterministic_algorithms_enabled():
            self.undo.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(True)

    def on_close(self, run: BaseRecipe) -> None:
        self.undo.close()

    def state_dict(self) -> dict[str, bool]:
        return {"tiles_long_rows": self.tiles.is_on}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self.tiles.is_on, self.is_restored = state["tiles_long_rows"], True


def _fuse(module: nn.Module) -> None:
    """Work inside a recomputation too, or that would change how the module rounds."""
    holder = module.forward if isinstance(module.forward, Recomputed) else module
    is_stock = getattr(holder.forward, "__func__", None) is type(module).forward
    if is_stock and (forward := fused_mlp(module) or fused_rope(module)):
        holder.forward = forward


def heap_policy(recipe: Recipe, mesh: Mesh, keeps: bool | None) -> Literal["keep", "return"] | None:
    """Each block that is recomputed, gathered or unpacked leaves holes in the heap as large as what that saves."""
    if mesh.device.type != "cpu":
        return None
    swap = recipe.options_of(SWAPPED)
    recomputes = recipe.provides(RECOMPUTED) or swap.get("offload_activations")
    if keeps is None:
        keeps = not (recomputes or mesh.size("dp_shard") > 1 or recipe.provides(QUANTIZED))
    return "keep" if keeps and swap.get("memory") is None else "return"


def threads_within_quota() -> int:
    """torch counts the host's cores. Threads beyond a container's quota spend it on waiting for each other."""
    usual = torch.get_num_threads()
    try:
        quota, period = map(int, _CPU_QUOTA.read_text().split())
    except (OSError, ValueError):  # With no limit, it reads "max".
        return usual
    return usual if "OMP_NUM_THREADS" in os.environ else min(usual, math.ceil(quota / period))
