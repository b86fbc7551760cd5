"""Compares a result's folder with the run that it came from."""

import logging
from contextlib import ExitStack
from pathlib import Path

import psutil
import torch

from recipe_components.checkpoint.store import name_of
from recipe_components.checkpoint.stored_run import StoredRun, stored_run
from recipe_components.export.record import RECORD, Record
from recipe_components.generation.streaming import free_bytes
from recipe_components.kernels.kernels import threads_within_quota
from recipe_components.models import CausalLM
from recipe_components.models.heap import treat_freed_memory
from recipe_components.traits import SWAPPED
from recipe_components.verification.findings import Findings
from recipe_components.verification.reference import Reference
from recipe_engine import Mesh, RecipeError
from recipe_engine.files import with_home
from recipe_engine.mesh import choose_mesh
from recipe_engine.rng import Generators

log = logging.getLogger(__name__)

# What a model may take where memory is known to be scarce, and no budget says more.
FRUGAL_BYTES = 2**30 * 3 // 4


class NotVerifiable(RecipeError):
    """No stock library loads this kind of result as a language model or a classifier."""


def verify(
    run: str | Path | StoredRun,
    folder: str | Path,
    findings: Findings | None = None,
    *,
    step: int | str | None = None,
    device: str | None = None,
    memory: int | None = None,
    is_frugal: bool = False,
    accept_changed_base: bool = False,
) -> Findings:
    """Verify as `recipe-run verify` does. The folder is sound if the result has no `failures`.

    Args:
        run: A run's folder, or one of its checkpoints.
        findings: Collects them as they are made.
        step: A step's number, or "best". By default, the one that the folder is from.
        memory: The most bytes that the process is to take. By default the run's `swap.memory`, or all that is free.
        is_frugal: Without `memory`, swap any but a small model.
    """
    stored, path, findings = stored_run(run, accept_changed_base), with_home(folder), findings or Findings()
    path, files = (path.parent, [path]) if path.is_file() else (path, sorted(path.glob("*.gguf")))
    if not (kind := stored.recipe.specs["model"].kind) or not issubclass(kind, CausalLM):
        raise NotVerifiable(f"{stored.typed} has no transformers model, so it cannot be verified. Load it to try it.")
    is_stock = any((path / name).is_file() for name in ("config.json", "adapter_config.json"))
    if not (is_stock or files) or any(own.suffix != ".gguf" for own in files):
        raise RecipeError(f"{folder} has no config.json, adapter_config.json or GGUF file. Name an export's folder.")
    is_result = path.resolve() == stored.result
    checkpoint = _checkpoint(stored, path, None if step is None else str(step), is_result)
    mesh = choose_mesh(device or ("cpu" if stored.summary.get("device") == "cpu" else "auto"), "fp32")
    torch.set_num_threads(threads_within_quota())
    with ExitStack() as stack, Generators(mesh.device).preserved():
        treat_freed_memory("return")
        stack.callback(treat_freed_memory, "usual")
        reference = Reference(stored, checkpoint, mesh, _room(stored, mesh, memory, is_frugal), stack)
        if reference.lack_of_data:
            findings.add("left out", "examples", f"a fixed text stands in for the run's: {reference.lack_of_data}.")
        if files and (not is_stock or Path(folder).is_file()):
            from recipe_components.verification.gguf_files import verify_gguf

            verify_gguf(findings, reference, files)
        else:
            from recipe_components.verification.folders import verify_folder

            verify_folder(findings, reference, path.resolve())
    return findings


def _checkpoint(run: StoredRun, folder: Path, step: str | None, is_result: bool) -> Path | None:
    """Return the checkpoint that the folder is from, or None for the run's model/."""
    if step is not None or run.named_checkpoint:
        return run.checkpoint(step)
    own, of_result = (Record.read(path / RECORD).step for path in (folder, run.result))
    of_result = run.summary["step"] if of_result is None else of_result
    own = of_result if own is None else own
    if run.store.folder / name_of(own) in run.store.saved():
        return run.checkpoint(str(own))
    if is_result:
        raise RecipeError(f"{run.typed} has no checkpoint of step {own}, so there is nothing to compare model/ with.")
    if own != of_result or not run.result.is_dir():
        log.warning(f"{folder} is of step {own}, which the run does not have. Its newest weights are compared.")
    return None if run.result.is_dir() else run.checkpoint(None)


def _room(run: StoredRun, mesh: Mesh, memory: int | None, is_frugal: bool) -> int:
    """Return how many bytes one model may take."""
    budget, free = memory or run.recipe.options_of(SWAPPED).get("memory"), int(0.8 * free_bytes(mesh))
    used = psutil.Process().memory_info().rss if mesh.device.type == "cpu" else 0
    room = int(0.8 * (budget - used)) if budget else free
    is_scarce = not memory and (is_frugal or (run.recipe.provides(SWAPPED) and not budget))
    return min(room, free, FRUGAL_BYTES) if is_scarce else min(room, free)
