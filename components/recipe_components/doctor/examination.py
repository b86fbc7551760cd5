"""The order of the checks, and the report that they make."""

import platform
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from recipe_components.doctor.checks import Check, Outcome, anonymous, carry_out
from recipe_components.doctor.collective import check_all_reduce
from recipe_components.doctor.kernels import kernel_checks
from recipe_components.doctor.runs import TinyRuns
from recipe_components.doctor.timing import Timings
from recipe_components.kernels.kernels import threads_within_quota
from recipe_components.planning.rates import Rates, device_name
from recipe_components.swap.store import size_text
from recipe_engine import Mesh
from recipe_engine.mesh import DTYPES, choose_mesh

_LIBRARIES = ("recipe-run", "torch", "triton", "transformers", "peft", "bitsandbytes", "torchao")


def examine(device: str, show: Callable[[str], None]) -> dict[str, Any]:
    """Carry out every check, showing each line of the report as it is found. Returns the report as plain data."""
    mesh = choose_mesh(device, "auto")
    machine, versions = _machine(mesh), _versions()
    for label, facts in {"machine": machine, "with": versions}.items():
        show(f"{label:<8}{', '.join(f'{name} {value}' for name, value in facts.items())}")
    show("")
    outcomes: list[Outcome] = []
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads_within_quota())
        runs = TinyRuns(mesh, Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="recipe-run-doctor-"))))
        timings = Timings(mesh, runs)
        for name, check in _checks(mesh, runs, timings):
            outcomes.append(carry_out(name, check))
            show(str(outcomes[-1]))
    try:
        # Of a measurement that was cut short, a plan could make no use.
        if timings.is_enough_for_a_plan:
            Rates(**timings.found).keep(mesh.device)
    except OSError as error:
        show(anonymous(f"\nThe rates cannot be kept for `plan`: {error}. Set XDG_CACHE_HOME to a folder of yours."))
    return {
        "machine": machine,
        "versions": versions,
        "checks": [outcome._asdict() for outcome in outcomes if outcome.ok is not None],
        "not_available": {outcome.name: outcome.detail for outcome in outcomes if outcome.ok is None},
        "rates": timings.found,
    }


def _checks(mesh: Mesh, runs: TinyRuns, timings: Timings) -> Iterator[tuple[str, Check]]:
    # The kernels come late, because one that faults leaves a CUDA device unusable for the rest of the process.
    yield from timings.checks()
    for precision in DTYPES:
        yield f"a step in {precision}", partial(runs.check_step, precision)
    yield "swap of trained weights", runs.check_swap_of_trained_weights
    yield "swap from the disk, under LoRA", runs.check_swap_under_lora
    yield "a checkpoint's round trip", runs.check_checkpoint
    yield "the exported result", runs.check_export
    yield "generation", runs.check_generation
    yield from kernel_checks(mesh)
    yield "an all-reduce between two devices", partial(check_all_reduce, mesh.device, runs.folder)


def _machine(mesh: Mesh) -> dict[str, Any]:
    facts: dict[str, Any] = {"device": f"{mesh.device} ({device_name(mesh.device)})", "precision": mesh.precision}
    if mesh.device.type == "cuda":
        facts["capability"] = ".".join(map(str, torch.cuda.get_device_capability(mesh.device)))
        facts["device_memory"] = size_text(torch.cuda.get_device_properties(mesh.device).total_memory)
    facts |= {"gpus": torch.cuda.device_count(), "host_memory": size_text(psutil.virtual_memory().total)}
    return facts | {"system": f"{platform.system()} {platform.mac_ver()[0] or platform.release()} {platform.machine()}"}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    toolkits = {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    return versions | {"torch": str(torch.__version__)} | {name: own for name, own in toolkits.items() if own}
