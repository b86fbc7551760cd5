"""Faster layers, and the process's settings for the length of a run."""

import logging
import math
import os
from contextlib import ExitStack
from pathlib import Path
from types import MethodType
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from recipe_components.kernels import fusion
from recipe_components.kernels.gated_mlp import fused_mlp
from recipe_components.kernels.lora import lean_lora
from recipe_components.kernels.mlp_tiles import TILE_TOKENS, MLPTiles
from recipe_components.kernels.norm import lean_norm
from recipe_components.kernels.rope import fused_rope
from recipe_components.kernels.spinning import spinning_only_when_alone
from recipe_components.models.heap import treat_freed_memory
from recipe_components.models.matmul import CpuMatmuls, is_onednn_faster, limit_kept_shapes, linear, multiplying
from recipe_components.models.page_pool import built_pool, can_build, pages_reused
from recipe_components.models.recompute import Recomputed
from recipe_components.traits import COMPILED, FLOAT8, QUANTIZED, RECOMPUTED, SWAPPED
from recipe_engine import BaseRecipe, Callback, Mesh, OptionError, Purpose, Recipe, Stage, Transform, Void

log = logging.getLogger(__name__)

# A smaller model would not win back the time that the page pool takes to build.
FEWEST_WEIGHTS_TO_POOL = 10**7

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


class Kernels(Transform, Callback):
    """How the arithmetic is carried out. The process's settings are put back when the run ends.

    Args:
        lean_layers: Run LoRA layers, RMS norms and RoPE as single operations, and on CUDA also an MLP's gating.
            Take a long row through an MLP in tiles. The mathematics is the same.
        keep_freed_memory: On Linux and a CPU, have glibc keep freed memory, which is faster and raises the peak, or
            hand it back. By default a pool reuses it and leaves the peak as it is. That needs a C++ compiler.
            Without one it is kept, unless blocks are recomputed, sharded or quantized.
        num_threads: For CPU arithmetic. By default torch's choice, but no more than a container's quota allows.
        tf32: Let CUDA round the inputs of fp32 matmuls to 10 bits, which is several times faster.
        deterministic: Use only kernels that give the same bits every time. Those on a CPU do already.
        onednn: On a CPU, give large fp32 matmuls to oneDNN. By default that is done on AMD processors with AVX-512,
            where it is twice as fast as torch's usual library.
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
            reason="under swap.memory, which never lets freed memory raise the peak. Remove it.",
        ),
        Void(
            "keep_freed_memory",
            when=lambda options, recipe: recipe.device not in ("auto", "cpu"),
            reason="unless the device is a CPU. Remove it.",
        ),
        Void(
            "onednn",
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
        onednn: bool | None = None,
    ) -> None:
        # The compiler fuses these layers itself, and would compile anew for each one that has its own forward.
        self.lean_layers = lean_layers and not recipe.provides(COMPILED)
        self.fuses = mesh.device.type in fusion.FUSING_DEVICES
        has_budget = recipe.options_of(SWAPPED).get("memory") is not None
        self.tiles = MLPTiles(TILE_TOKENS[mesh.device.type], has_budget)
        # float8 takes its scales from all the tokens at once.
        self.has_tiles = self.lean_layers and not recipe.provides(FLOAT8)
        uses_onednn = mesh.device.type == "cpu" and (is_onednn_faster() if onednn is None else onednn)
        self.matmuls = CpuMatmuls(uses_onednn, batches_in_fp32=True)
        # A run that release 0.1.0 began goes on with whole rows and torch's own matmuls, and so with the same bits.
        self.is_restored = self.rounds_as_first_release = False
        if mesh.device.type == "cpu":
            # The few of a budget fit in its reserve.
            limit_kept_shapes(20 if has_budget else 128)
        self.keep_freed_memory = keep_freed_memory
        self.heap_policy = heap_policy(recipe, mesh, keep_freed_memory)
        self.may_pool = mesh.device.type == "cpu" and (keep_freed_memory is None or has_budget) and can_build()
        self.num_threads = num_threads
        self.tf32 = tf32
        self.deterministic = deterministic
        self.undo = ExitStack()
        if tf32 and mesh.device.type != "cuda":
            log.warning(f"kernels.tf32 has no effect on {mesh.device}.")
        if onednn and not torch.backends.mkldnn.is_available():
            raise OptionError("onednn", "needs a torch that is built with oneDNN, and this one is not. Remove it.")
        if deterministic:  # cuBLAS reads this once, at its first use.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    def apply(self, model: nn.Module) -> nn.Module:
        if self.heap_policy == "return":  # Already, or loading would leave holes that later tensors settle in.
            treat_freed_memory("return")
        for module in model.modules() if self.lean_layers else ():
            if forward := lean_lora(module) or lean_norm(module):
                module.forward = forward
            elif self.matmuls.by_onednn and type(module) is nn.Linear and "forward" not in vars(module):
                module.forward = MethodType(_linear, module)  # type: ignore[method-assign]
            else:
                _fuse(module, self.fuses)
            if self.has_tiles:
                self.tiles.install(module)
        return model

    def pools_pages(self, model: nn.Module) -> bool:
        return self.may_pool and sum(parameter.numel() for parameter in model.parameters()) >= FEWEST_WEIGHTS_TO_POOL

    def on_start(self, run: BaseRecipe) -> None:
        self.rounds_as_first_release |= bool(run.step) and not self.is_restored
        self.tiles.is_on = not self.rounds_as_first_release
        if not self.rounds_as_first_release:
            self.undo.enter_context(multiplying(self.matmuls))
        if pool := self.pools_pages(run.model) and built_pool():
            self.undo.enter_context(pages_reused(pool))
        if self.heap_policy:
            treat_freed_memory("return" if pool else self.heap_policy)
            self.undo.callback(treat_freed_memory, "usual")
        if (threads := self.num_threads or threads_within_quota()) != torch.get_num_threads():
            self.undo.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if run.mesh.device.type == "cpu":
            self.undo.enter_context(spinning_only_when_alone(threads))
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
        return {"rounds_as_first_release": self.rounds_as_first_release}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self.rounds_as_first_release, self.is_restored = state.get("rounds_as_first_release", False), True


def _linear(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)


def _fuse(module: nn.Module, with_mlps: bool) -> None:
    """Work inside a recomputation too, or that would change how the module rounds."""
    holder = module.forward if isinstance(module.forward, Recomputed) else module
    is_stock = getattr(holder.forward, "__func__", None) is type(module).forward
    if is_stock and (forward := (fused_mlp(module) if with_mlps else None) or fused_rope(module)):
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
