"""Fills `torch.cuda` or `torch.mps` with the stand-in's streams, events, generator and memory figures."""

import enum
import importlib
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests.standin import library, waits

native = library.load()


class Event:
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False):
        return torch.Event(enable_timing=enable_timing)  # It cannot time the instances of a subclass.


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return super().__new__(cls)


class CudaError(enum.IntEnum):
    success = 0
    hostMemoryAlreadyRegistered = 712
    hostMemoryNotRegistered = 713


_RUNTIME = SimpleNamespace(
    cudaError=CudaError,
    cudaGetErrorString=lambda error: error.name,
    cudaHostRegister=lambda start, size, flags: CudaError(0 if native.pin(start, size) else 712),
    cudaHostUnregister=lambda start: CudaError(0 if native.unpin(start) else 713),
    cudaProfilerStart=lambda: CudaError.success,
    cudaProfilerStop=lambda: CudaError.success,
)
_MEMORY = {
    "memory_allocated": lambda device=None: native.allocated_bytes(),
    "memory_reserved": lambda device=None: native.allocated_bytes(),
    "max_memory_allocated": lambda device=None: native.peak_bytes(),
    "max_memory_reserved": lambda device=None: native.peak_bytes(),
    "reset_peak_memory_stats": lambda device=None: native.reset_peak(),
}


def fill(kind):
    generator = torch.Generator(kind.device)
    native.set_default_generator(generator._cdata)
    (_fill_cuda if kind.device == "cuda" else _fill_mps)(kind, generator)
    vars(torch.get_device_module(kind.device)).update(
        Event=Event,
        is_available=_always(True),
        device_count=_always(1),
        synchronize=lambda device=None: waits.note("synchronize"),
        empty_cache=_always(None),
    )
    vars(torch.accelerator).update(_MEMORY, empty_cache=_always(None))
    torch.UntypedStorage.__new__ = _new_storage


def _new_storage(cls, *arguments, **options):
    """A CPU build's own constructor knows no other device."""
    if torch.device(options.get("device") or "cpu").type not in ("cuda", "mps"):
        return torch._C.StorageBase.__new__(cls, *arguments, **options)
    return torch.empty(arguments or 0, dtype=torch.uint8, **options).untyped_storage()


def _always(value):
    return lambda *arguments, **options: value


def _fill_cuda(kind, generator):
    major, minor = kind.capability
    properties = SimpleNamespace(name="Stand-in GPU", major=major, minor=minor, total_memory=kind.memory, uuid="0")
    vars(properties).update(
        multi_processor_count=108, clock_rate=1_410_000, memory_clock_rate=1_215_000, memory_bus_width=5120
    )
    torch.cuda._initialized = True
    vars(torch.cuda).update(
        _MEMORY,
        default_generators=(generator,),
        Stream=Stream,
        stream=lambda stream: stream or nullcontext(),
        current_stream=lambda device=None: torch.accelerator.current_stream(),
        default_stream=_always(torch.accelerator.current_stream()),
        set_stream=torch.accelerator.set_stream,
        current_device=_always(0),
        set_device=torch.accelerator.set_device_index,
        _exchange_device=_always(0),
        _maybe_exchange_device=_always(0),
        get_device_properties=_always(properties),
        is_bf16_supported=lambda including_emulation=True: including_emulation or major >= 8,
        is_current_stream_capturing=_always(False),
        mem_get_info=lambda device=None: (kind.memory - native.allocated_bytes(), kind.memory),
        set_per_process_memory_fraction=lambda share, device=None: native.set_capacity(int(share * kind.memory)),
        cudart=_always(_RUNTIME),
    )
    vars(torch.cuda.random).update(current_device=_always(0), device_count=_always(1))
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = _always(False)
    torch.cuda.profiler.cudart = torch.cuda.cudart
    torch.cuda._cudart = _RUNTIME
    torch.cuda.nvtx._nvtx = SimpleNamespace(rangePushA=_always(0), rangePop=_always(0), markA=_always(None))
    # Until CUDA is first used, torch takes no memory for pinned.
    torch.empty(1, pin_memory=True)
    importlib.import_module("recipe_components.storage.pinned").seen_from = _seen_from


def _seen_from(device, tensor):
    if tensor.numel() and not tensor.is_pinned():
        raise RuntimeError("A GPU can reach only host memory that is pinned.")
    return torch.ops.standin.on_device(tensor.detach())


def _fill_mps(kind, generator):
    vars(torch._C).update(
        _has_mps=True,
        _mps_is_available=_always(True),
        _mps_is_in_bad_fork=_always(False),
        _mps_is_on_macos_or_newer=lambda major, minor: (major, minor) <= (15, 0),
        _mps_get_name=_always("Stand-in Apple GPU"),
        _mps_get_core_count=_always(1),
        _mps_get_default_generator=_always(generator),
        _mps_currentAllocatedMemory=native.allocated_bytes,
        _mps_driverAllocatedMemory=native.allocated_bytes,
        _mps_recommendedMaxMemory=_always(kind.memory),
    )
    torch.backends.mps.is_available.cache_clear()
    importlib.import_module("bitsandbytes.backends.mps.ops")
