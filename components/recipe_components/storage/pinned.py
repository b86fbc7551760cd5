"""Pinned host memory, which a CUDA device reads and writes while the host goes on."""

import ctypes
import mmap
import os
import weakref
from contextlib import suppress
from types import SimpleNamespace

import torch
from torch import Tensor

from recipe_components.trials import Trial, drawn

# CUDA's flags for memory that every context may use, and that kernels may address.
_PORTABLE_AND_MAPPED = 3


def pinned_bytes(nbytes: int, device: torch.device) -> Tensor:
    """Return whole pages of our own, pinned. torch's allocator would round the size up to a power of two."""
    pages = mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE)
    # Or a data loader's forked worker would be given a copy of all of it.
    pages.madvise(mmap.MADV_DONTFORK)
    with suppress(OSError):  # Huge pages are pinned faster, and a kernel may have none.
        pages.madvise(mmap.MADV_HUGEPAGE)
    buffer = torch.frombuffer(pages, dtype=torch.uint8).zero_()
    with torch.cuda.device(device):
        status = torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), len(pages), _PORTABLE_AND_MAPPED)
    if int(status):
        problem = f"CUDA cannot pin {nbytes:,} more bytes of the host's memory (error {int(status)})"
        raise MemoryError(f"{problem}. Under swap, use --swap.store disk")
    weakref.finalize(pages, _unpin, buffer.data_ptr(), device, os.getpid()).atexit = False
    return buffer[:nbytes]


def _unpin(address: int, device: torch.device, owner: int) -> None:
    if os.getpid() == owner:
        torch.cuda.synchronize(device)  # A copy may still be under way.
        torch.cuda.cudart().cudaHostUnregister(address)


def seen_from(device: torch.device, tensor: Tensor) -> Tensor:
    """Return a device tensor over the same pinned memory. A kernel that reads it fetches just what it needs."""
    address = ctypes.c_uint64()
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # It gives this thread the context that the driver asks for.
        # The device's address is not the host's everywhere, and torch has no call for it.
        find = ctypes.CDLL("libcuda.so.1").cuMemHostGetDevicePointer_v2
        if status := find(ctypes.byref(address), ctypes.c_void_p(tensor.data_ptr()), 0):
            raise MemoryError(f"CUDA cannot map pinned memory into {device} (error {status})")
        interface = {"shape": (tensor.nbytes,), "typestr": "|u1", "data": (address.value, False), "version": 2}
        mapped = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, owner=tensor), device=device)
    return mapped.view(tensor.dtype).view(tensor.shape)


def _rows_in_place(table: Tensor, rows: Tensor) -> Tensor:
    staged = pinned_bytes(table.nbytes, rows.device).view(table.dtype).view(table.shape)
    mapped = seen_from(rows.device, staged)
    staged.copy_(table)  # Only now, so that a copy in place of a view would be found out.
    return mapped[rows].cpu()


IN_PLACE = Trial(
    "reading pinned memory in place",
    _rows_in_place,
    lambda table, rows: table[rows.cpu()],
    lambda device, dtype: [*drawn([(50, 64)], torch.device("cpu"), dtype), torch.arange(49, 0, -7, device=device)],
    lambda device, dtype: device.type == "cuda",
)
