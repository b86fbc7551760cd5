"""A plan as plain data, and as text."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

from recipe_components.models.heap import treat_freed_memory
from recipe_components.planning.duration import estimate_time, time_lines
from recipe_components.planning.needs import Planner
from recipe_components.planning.remedies import Overrides, Remedies
from recipe_components.swap.store import size_text
from recipe_components.traits import COMPILED, FAKE_QUANTIZED, FLOAT8, LATENTS
from recipe_engine import OptionError, Recipe, RecipeError
from recipe_engine.mesh import mesh_for

log = logging.getLogger(__name__)


def plan(recipe: Recipe, changed: Callable[[Overrides], Recipe], available: int | None) -> dict[str, Any]:
    _require_latents(recipe)
    if uncounted := [spec.path for trait in (FAKE_QUANTIZED, FLOAT8, COMPILED) if (spec := recipe.provider(trait))]:
        log.warning(f"The plan does not count what {' and '.join(uncounted)} changes in the use of memory.")
    rank_count = math.prod(size for axis, size in recipe.axis_sizes.items() if axis != "ep_size")
    mesh = mesh_for(recipe)
    planner = Planner(mesh, rank_count, available)
    try:
        needs = planner.needs_of(recipe)
        fits = needs.fits_memory and needs.fits_disk
        logging.disable(logging.WARNING)  # Each try would say the same of the data again.
        remedies = [] if fits else Remedies(recipe, needs, planner, changed).find()
        time = estimate_time(recipe, mesh, rank_count, needs)
    finally:
        logging.disable(logging.NOTSET)
        treat_freed_memory("usual")
    return {
        "device": str(mesh.device),
        "precision": mesh.precision,
        "ranks": rank_count,
        "steps": needs.steps,
        "tokens": needs.tokens,
        "largest_micro_batch": needs.largest_micro_batch,
        "auto_batch_size": needs.auto_size,
        "memory": {"needed": needs.memory.peak, "available": needs.available, "parts": needs.memory.parts},
        "least_swap_memory_gib": needs.memory.least_budget_gib,
        "disks": [disk._asdict() | {"folder": str(disk.folder.absolute())} for disk in needs.disks],
        "files": {writing.what: writing.nbytes for writing in needs.writings},
        "time": time,
        "fits": fits,
        "remedies": [
            {"overrides": own.overrides, "memory": own.needs.memory.peak, "cost": own.cost} for own in remedies
        ],
    }


def as_text(found: dict[str, Any]) -> str:
    memory, tokens, largest = found["memory"], found["tokens"], found["largest_micro_batch"]
    of_each = f" for each of {found['ranks']} ranks" * (found["ranks"] > 1)
    lines = [
        f"device   {found['device']}, precision {found['precision']}",
        f"steps    {found['steps']:,}"
        + (f", in micro-batches of {size}" if (size := found["auto_batch_size"]) else ""),
        f"tokens   {tokens:,}, at most {largest:,} in a micro-batch"
        if tokens and largest
        else "tokens   not known, so the memory is that of the first micro-batch",
        f"memory   {size_text(memory['needed'])}{of_each}, of {size_text(memory['available'])} available",
        *_itemised(memory["parts"]),
        *(
            f"disk     {size_text(own['needed'])}, of {size_text(own['free'])} free at {own['folder']}"
            for own in found["disks"]
        ),
        *_itemised(found["files"]),
        *time_lines(found["time"]),
    ]
    return "\n".join([*lines, "", *_verdict(found)])


def _itemised(sizes: dict[str, int]) -> Iterator[str]:
    return (f"{size_text(nbytes):>20}  {name}" for name, nbytes in sizes.items())


def _verdict(found: dict[str, Any]) -> Iterator[str]:
    if found["fits"]:
        yield "It fits."
        return
    least = found["least_swap_memory_gib"]
    yield f"It does not fit: swap.memory must be at least {least}GiB." if least else "It does not fit."
    if not found["remedies"]:
        yield "No override that was tried fits either. It takes more memory or disk, more ranks, or a smaller model."
        return
    yield "It would with any one of these lines:"
    for remedy in found["remedies"]:
        words = " ".join(f"--{key} {'true' if value is True else value}" for key, value in remedy["overrides"].items())
        yield f"  {words}  # {size_text(remedy['memory'])}; {remedy['cost']}"


def _require_latents(recipe: Recipe) -> None:
    """Their shapes come from the encoders, which would have to be downloaded and run."""
    if not recipe.specs["model"].options.get("pretrained_model_name_or_path"):
        return
    for spec in recipe.specs.values():
        if LATENTS in spec.traits and not spec.options.get("trust_cache"):
            remedy = f"Fill it with `recipe-run data`, then plan with --{spec.path}.trust_cache true."
            raise RecipeError(spec.place(OptionError("", f"can be planned only from its cache. {remedy}")))
