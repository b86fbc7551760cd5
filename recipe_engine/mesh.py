"""Where a run computes, in what precision, and how its ranks are arranged."""

import math
import resource
import sys
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from recipe_engine.bindings import from_components
from recipe_engine.config.axes import AXES
from recipe_engine.config.spec import Recipe
from recipe_engine.config.traits import COMPENSATED, OWN_SYNC
from recipe_engine.errors import RecipeError
from recipe_engine.job_variables import local_rank
from recipe_engine.ranks import Ranks
from recipe_engine.rng import derive_seed

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# From the axis whose ranks lie furthest apart to the one with the most traffic, whose ranks are neighbours.
GRID = ("pp", "dp_replicate", "dp_shard", "cp", "tp")
DATA = ("dp_replicate", "dp_shard")


@dataclass(frozen=True)
class Mesh:
    """Axes are named as in `GRID`. Several together count as one, in that order.

    Attributes:
        sums_replicas: Whether the replicas' gradients are summed for the optimizer, rather than left to it.
        round_length: Under local steps, how many of them the ranks take apart before they meet.
        trained_dtype: The narrowest type of a weight that is trained.
    """

    device: torch.device
    precision: str
    ranks: Ranks = field(default_factory=Ranks)
    axis_sizes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(AXES, 1))
    sums_replicas: bool = True
    round_length: int | None = None
    trained_dtype: torch.dtype = torch.float32

    @property
    def step_ranks(self) -> Ranks:
        """The ranks that take a step together. Nothing inside a step may wait for any other."""
        return Ranks() if self.round_length else self.ranks

    @property
    def dtype(self) -> torch.dtype:
        """The type of the arithmetic and of frozen weights."""
        return DTYPES[self.precision]

    @property
    def splits_model(self) -> bool:
        """Whether a pass through the model involves other ranks."""
        return self.size("dp_replicate") < self.ranks.count or self.size("ep") > 1

    def size(self, *axes: str) -> int:
        return math.prod(self.axis_sizes[f"{axis}_size"] for axis in axes)

    def index(self, *axes: str) -> int:
        """Return this rank's place along the axes."""
        return next(line.index(self.ranks.rank) for line in self.lines(*axes) if self.ranks.rank in line)

    def lines(self, *axes: str) -> list[list[int]]:
        """The sets of ranks that differ only along the axes."""
        grid = np.arange(self.ranks.count).reshape([self.size(axis) for axis in GRID])
        along = sorted(map(GRID.index, axes))
        return np.moveaxis(grid, along, range(-len(along), 0)).reshape(-1, self.size(*axes)).tolist()

    def group(self, *axes: str) -> Any:
        """Return this rank's process group along the axes. All ranks must ask for it the first time."""
        return self.ranks.group_among(self.lines(*axes))

    def own_seed(self, seed: int, step: int = 0) -> int:
        """Ranks draw differently, except those of tensor parallelism, which repeat parts of each other's work."""
        stream = self.ranks.rank // self.size("tp")
        return derive_seed(seed, "rank", stream, step) if stream or step else seed

    def autocast(self) -> AbstractContextManager[Any]:
        if self.dtype is torch.float32:
            return nullcontext()
        # The cache would hold a second copy of every weight that it has seen.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def peak_memory_gib(self) -> float:
        """Return the peak memory of a CUDA device, or else of the process, with that of a Mac's GPU on top."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) / 2**30
        return (_peak_of_process() + (_peak_of_mps() if self.device.type == "mps" else 0)) / 2**30


def _peak_of_process() -> int:
    # On Linux, getrusage also counts the peak of the process that started this one.
    if sys.platform == "linux" and (found := Path("/proc/self/status").read_text().partition("VmHWM:")[2]):
        return int(found.split()[0]) * 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 2**10)


def _peak_of_mps() -> int:
    """An older torch keeps no peak. What its allocator holds is the nearest, since it keeps what has been freed."""
    has_peak = torch.__version__ >= "2.13"
    return torch.accelerator.max_memory_allocated() if has_peak else torch.mps.driver_allocated_memory()


def is_sharded(tensor: object) -> bool:
    """Tell whether it is a DTensor, without the second that it takes to import those."""
    return hasattr(tensor, "device_mesh")


def local_part(tensor: Any) -> torch.Tensor:
    """Return what this rank holds of a tensor, in the same memory."""
    if not is_sharded(tensor):
        return tensor.detach()
    local = tensor.detach().to_local()
    # A weight that FSDP gathers in another form wraps its plain values.
    return getattr(local, local.__tensor_flatten__()[0][0]) if hasattr(local, "fsdp_pre_all_gather") else local


def sent_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor to a device, through pinned memory for a GPU, or it would wait for the work queued there."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def moved_to(values: Any, device: torch.device) -> Any:
    """Send every tensor in nested tuples, lists and dicts to the device."""
    return tree_map_only(torch.Tensor, lambda tensor: sent_to(tensor, device), values)


def arithmetic_dtype(tensor: torch.Tensor) -> torch.dtype:
    """The type in which a matmul of this tensor would run here."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def mesh_for(recipe: Recipe, rank_count: int = 1, earlier_precision: str | None = None) -> Mesh:
    """Return the mesh of a rank of the recipe's run, before it has met the others."""
    mesh = choose_mesh(recipe.device, recipe.precision, rank_count, earlier_precision)
    is_compensated = mesh.precision == "bf16" and recipe.provides(COMPENSATED)
    return replace(
        mesh,
        axis_sizes=recipe.axis_sizes,
        sums_replicas=not recipe.provides(OWN_SYNC),
        round_length=from_components("conventions:round_length")(recipe),
        trained_dtype=mesh.dtype if is_compensated else torch.float32,
    )


def choose_mesh(device_name: str, precision: str, rank_count: int = 1, earlier_precision: str | None = None) -> Mesh:
    """Return a mesh of this process alone, with the device that it has as one of `rank_count`.

    Args:
        earlier_precision: That of a stored run, which `auto` keeps on a Mac.
    """
    device = _choose_device(device_name, rank_count)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if precision == "auto":
        precision = _choose_precision(device, earlier_precision)
    return Mesh(device, precision)


def _choose_device(name: str, rank_count: int) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = [*gpus, *["mps"] * (torch.backends.mps.is_available() and rank_count == 1), "cpu"]
    if rank_count > 1 and gpus and name in ("auto", "cuda"):
        if local_rank() >= len(gpus):
            raise RecipeError(f"This machine has {len(gpus)} GPUs, and more ranks. Lower --nproc-per-node.")
        return torch.device(gpus[local_rank()])
    chosen = {"auto": present[0], "cuda": "cuda:0"}.get(name, name)
    if chosen not in present:
        raise RecipeError(f"device is {name}, but this machine has only {', '.join(present)}. Use --device auto.")
    # With its index, as a tensor reports it, or the two would not compare equal.
    return torch.device("mps:0" if chosen == "mps" else chosen)


def _choose_precision(device: torch.device, earlier: str | None) -> str:
    if device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0):  # Metal has had bf16 since then.
        return earlier or "bf16"
    if device.type != "cuda":
        # Most CPUs emulate bf16, ten or more times slower than they run fp32.
        return "fp32"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
