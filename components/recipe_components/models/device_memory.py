"""How much memory a rank's device has, within the limits of a container, a job or the process."""

import resource
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from recipe_engine import Mesh

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")


def total_bytes(mesh: Mesh) -> int:
    """Return the memory that this rank could take if nothing else ran. It is the same from one run to the next."""
    if mesh.device.type == "cuda":
        return torch.cuda.get_device_properties(mesh.device).total_memory
    total = min([psutil.virtual_memory().total, *(most for _, most in cgroup_memory())])
    return min([_for_device(total, mesh.device) // mesh.ranks.count, *_data_limit()])


def untaken_bytes(mesh: Mesh) -> int:
    """Return the memory that this rank could still take."""
    if mesh.device.type == "cuda":
        cached = torch.cuda.memory_reserved(mesh.device) - torch.cuda.memory_allocated(mesh.device)
        return torch.cuda.mem_get_info(mesh.device)[0] + cached
    taken = getattr(psutil.Process().memory_info(), "data", 0)
    return min([free_on_host(mesh.device) // mesh.ranks.count, *(limit - taken for limit in _data_limit())])


def free_on_host(device: torch.device) -> int:
    free = min([psutil.virtual_memory().available, *(most - used for used, most in cgroup_memory())])
    return _for_device(free, device)


def _for_device(on_host: int, device: torch.device) -> int:
    """A Mac's GPU shares the host's memory, of which macOS lets it have only a part."""
    return min(on_host, torch.mps.recommended_max_memory()) if device.type == "mps" else on_host


def _data_limit() -> list[int]:
    limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
    return [] if limit == resource.RLIM_INFINITY else [limit]


def cgroup_memory() -> list[tuple[int, int]]:
    """The use and the limit of each Linux control group (version 2) around this process. Cached files do not count."""
    found = []
    with suppress(OSError):
        own = Path(_OWN_CGROUP.read_text().rpartition("::/")[2].strip())
        for group in (_CGROUPS / part for part in (own, *own.parents)):
            with suppress(OSError, ValueError):  # With no limit, it reads "max".
                sizes = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                used = int((group / "memory.current").read_text())
                used -= sum(int(sizes.get(kind, 0)) for kind in ("active_file", "inactive_file"))
                found.append((used, int((group / "memory.max").read_text())))
    return found
