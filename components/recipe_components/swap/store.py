"""Where swapped values live when they are not on the compute device, unless that is the model's own files."""

import math
import shutil
from functools import cached_property
from pathlib import Path
from typing import Literal

import psutil
import torch

from recipe_components.storage.bus import Bus, PinnedMemory
from recipe_components.storage.tensor_files import Medium, StoredTensor, working_file
from recipe_engine import OptionError


def size_text(nbytes: float) -> str:
    return f"{nbytes / 2**30:,.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.0f} MiB"


class Store:
    """Host memory, or one working file. It is the medium of its own tensors on disk, so that it can count writes."""

    def __init__(self, kind: Literal["host", "disk"], folder: Path, bus: Bus) -> None:
        self.kind = kind
        self.bus = bus
        self.folder = folder
        self.end = 0
        self.written_bytes = 0

    def allocate(self, dtype: torch.dtype, shape: tuple[int, ...], scale: float | None = None) -> StoredTensor:
        if self.kind == "host":
            return self.bus.allocate(dtype, shape, scale)
        nbytes = math.prod(shape) * dtype.itemsize
        self.end += nbytes
        return StoredTensor(self, self.end - nbytes, dtype, shape, scale)

    def owns(self, stored: StoredTensor) -> bool:
        return stored.file is self or isinstance(stored.file, PinnedMemory)

    def require_room(self, nbytes: int, purpose: str) -> None:
        if self.kind == "host" and nbytes > (free := psutil.virtual_memory().available):
            remedy = "Use --swap.store disk."
            raise OptionError(
                "store", f"needs {size_text(nbytes)} for {purpose}, and {size_text(free)} is free. {remedy}"
            )
        if self.kind == "disk" and nbytes and self._file and nbytes > (free := shutil.disk_usage(self.folder).free):
            raise OptionError(
                "working_dir",
                f"({self.folder}) needs {size_text(nbytes)} for {purpose}, and {size_text(free)} is free. "
                "Free some space, or name a folder on another disk.",
            )

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._file.read_into(offset, buffer)

    def write(self, offset: int, data: memoryview) -> None:
        self._file.write(offset, data)
        self.written_bytes += len(data)

    @cached_property
    def _file(self) -> Medium:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            return working_file(self.folder)
        except OSError as error:
            raise OptionError("working_dir", f"cannot be written to: {error.strerror}.") from error
