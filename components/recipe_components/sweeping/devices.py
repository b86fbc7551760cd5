"""The devices that a sweep's runs take, as the environment of each process that runs at one time."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from recipe_engine import Recipe, RecipeError


@dataclass(frozen=True)
class Worker:
    """A place for one run at a time. Its GPUs are the only ones that the run sees, so no recipe names their numbers."""

    name: str
    environment: dict[str, str]


def workers_for(devices: Sequence[str] | None, recipe: Recipe, rank_count: int) -> list[Worker]:
    """Share out the devices, which are all of one type. By default they are every GPU, if the recipe may take any."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = [*gpus, *["mps"] * torch.backends.mps.is_available(), "cpu"]
    if devices is None and gpus and recipe.device in ("auto", "cuda"):
        devices = gpus
    for name in devices or [recipe.device]:
        if name != "auto" and {"cuda": "cuda:0"}.get(name, name) not in present:
            option = "--devices has" if devices else "device is"
            raise RecipeError(f"{option} {name}, but this machine has only {', '.join(present)}. Name one of those.")
    if not devices:
        return [Worker("", {})]
    if devices[0] in gpus:
        return _gpu_workers([gpus.index(name) for name in devices], rank_count)
    # Each process would otherwise start a thread for every core.
    threads = os.environ.get("OMP_NUM_THREADS", str(max(torch.get_num_threads() // len(devices) // rank_count, 1)))
    return [Worker(name, {"OMP_NUM_THREADS": threads}) for name in devices]


def _gpu_workers(indices: Sequence[int], rank_count: int) -> list[Worker]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    groups = [indices[at : at + rank_count] for at in range(0, len(indices) - rank_count + 1, rank_count)]
    if not groups or any(len(set(group)) < rank_count for group in groups):
        remedy = "Lower it, or name more in --devices."
        raise RecipeError(f"--nproc-per-node is {rank_count}, so each run needs that many GPUs of its own. {remedy}")
    return [
        Worker(
            ",".join(f"cuda:{index}" for index in group),
            {"CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[at].strip() if visible else str(at) for at in group)},
        )
        for group in groups
    ]
