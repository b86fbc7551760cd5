"""Moves stored tensors to the device: from a file, through two small staging buffers."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from recipe_components.storage.backends import Backend
from recipe_components.storage.tensor_files import StoredTensor, TensorFile, bytes_of


class Transfer:
    """Serves one thread at a time. While one buffer is copied to the device, the other is read into."""

    def __init__(self, backend: Backend, staging_bytes: int | None = None) -> None:
        self.backend = backend
        # On the host they serve only casts, which are quickest in pieces that stay in the cache.
        self.staging_bytes = staging_bytes = staging_bytes or (2**20 if backend.is_host else 2**23)
        self.staging = deque((backend.staging_buffer(staging_bytes), backend.record("copy")) for _ in range(2))

    def run(self, pairs: Iterable[tuple[Tensor | StoredTensor, Tensor]], free: Any, label: str = "") -> Any:
        """Fill each destination once the event `free` has passed. Returns the event after which all are filled."""
        self.backend.wait("copy", free)
        with self.backend.annotated(label):
            for source, destination in pairs:
                if isinstance(source, Tensor):
                    self.backend.copy(source, destination)
                elif self.backend.is_host and source.dtype is destination.dtype:
                    source.file.read_into(source.offset, bytes_of(destination))
                else:
                    offset = source.offset
                    for part in destination.view(-1).split(self.staging_bytes // source.dtype.itemsize):
                        offset += self._move(source, offset, part)
        return self.backend.record("copy")

    def warm_up(self, sources: Iterable[StoredTensor], is_wanted: Callable[[], bool]) -> None:
        """Read files' values only to have them in the system's cache, which is no part of the process's memory."""
        for source in (own for own in sources if isinstance(own.file, TensorFile)):
            for start in range(0, source.nbytes, self.staging_bytes):
                if not is_wanted():
                    return
                source.file.read_into(source.offset + start, bytes_of(self.staging[0][0][: source.nbytes - start]))

    def _move(self, stored: StoredTensor, offset: int, part: Tensor) -> int:
        buffer, last_use = self.staging[0]
        self.backend.host_wait(last_use)
        chunk = buffer[: part.numel() * stored.dtype.itemsize]
        stored.file.read_into(offset, bytes_of(chunk))
        self.backend.copy(chunk.view(stored.dtype), part)
        self.staging[0] = buffer, self.backend.record("copy")
        self.staging.rotate()
        return chunk.numel()
