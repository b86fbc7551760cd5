"""Reads an optimizer's state, which may have been saved once for each replica."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from recipe_components.checkpoint.encoding import read_shared_state
from recipe_components.checkpoint.manifest import read_manifest
from recipe_components.storage.tensor_files import StoredTensor, on_demand
from recipe_engine import Mesh
from recipe_engine.mesh import GRID

log = logging.getLogger(__name__)


def read_optimizer_state(path: Path, mesh: Mesh) -> dict[str, Any]:
    """Read this replica's optimizer state, or the mean of all replicas' if their number has changed."""
    manifest = read_manifest(path)
    if not manifest.get("optimizer_per_replica"):
        return read_shared_state(path, "optimizer")
    sizes = [manifest["distributed"][f"{axis}_size"] for axis in GRID]
    count, stride = sizes[GRID.index("dp_replicate")], math.prod(sizes[GRID.index("dp_replicate") + 1 :])

    def of(replica: int) -> dict[str, Any]:
        ranks = [rank for rank in range(math.prod(sizes)) if rank // stride % count == replica]
        return read_shared_state(path, "optimizer", ranks)

    if count == mesh.size("dp_replicate") and not mesh.sums_replicas:
        return of(mesh.index("dp_replicate"))
    first, *others = map(of, range(count))
    if others:
        log.warning(f"The optimizer's state was saved for each of {count} replicas. All now have their mean.")
    for name, weight in read_shared_state(path, "model").items():
        if states := [own["state"][name] for own in (first, *others) if name in own.get("state", ())]:
            first["state"][name] = _mean(states, weight.shape)
    return first


def _mean(states: Sequence[Any], shape: tuple[int, ...]) -> Any:
    """Average the state that has a number for each weight. Counts and 8-bit codes are the first replica's."""
    first = states[0]
    if type(first) is dict:
        return {key: _mean([state[key] for state in states if state and key in state], shape) for key in first}
    if not (isinstance(first, StoredTensor) and first.shape == shape and first.dtype.is_floating_point):
        return first

    def compute() -> Any:
        return sum(item.read().float() / len(states) for item in states).to(first.dtype)  # type: ignore[union-attr]

    return on_demand(compute, first.dtype, shape)
