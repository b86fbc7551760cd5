"""Checks an all-reduce between two devices of this machine, in two processes of its own."""

import os
import sys
from datetime import timedelta
from pathlib import Path
from time import monotonic, perf_counter

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from recipe_components.doctor.checks import Failed, NotAvailable

_ELEMENTS = 2**23
_ROUNDS = 5
_PATIENCE_SECONDS = 90


def check_all_reduce(device: torch.device, folder: Path) -> str:
    if device.type != "cuda" or torch.cuda.device_count() < 2:
        raise NotAvailable("there is one device")
    if not dist.is_nccl_available():
        raise NotAvailable("this torch has no NCCL")
    return all_reduce_between([device, torch.device("cuda", (device.index + 1) % torch.cuda.device_count())], folder)


def all_reduce_between(devices: list[torch.device], folder: Path) -> str:
    ranks = mp.start_processes(_rank, (devices, folder), nprocs=len(devices), join=False)
    deadline = monotonic() + _PATIENCE_SECONDS
    try:
        while not ranks.join(timeout=1):
            if monotonic() > deadline:
                raise Failed(f"it hangs for {_PATIENCE_SECONDS} seconds. Try again with NCCL_P2P_DISABLE=1")
    except mp.ProcessRaisedException as error:  # Its text is a whole traceback.
        raise Failed(next(line for line in reversed(str(error).splitlines()) if line.strip())) from error
    finally:
        for process in ranks.processes:
            process.kill()
    return (folder / "all_reduce.txt").read_text(encoding="utf-8")


def _rank(rank: int, devices: list[torch.device], folder: Path) -> None:
    device = devices[rank]
    os.dup2(2, 1)  # The libraries' own prints must not end up in the report.
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ[variable] = "lo0" if sys.platform == "darwin" else "lo"
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend, timeout = "nccl" if device.type == "cuda" else "gloo", timedelta(seconds=_PATIENCE_SECONDS)
    dist.init_process_group(backend, (folder / "meeting").as_uri(), timeout, len(devices), rank)
    # Whole numbers, whose sums are exact in any order.
    parts = [torch.arange(_ELEMENTS).remainder(251 + other).float() for other in range(len(devices))]
    total = parts[rank].to(device, copy=True)
    dist.all_reduce(total)
    if wrong := int((total.cpu() != sum(parts)).sum()):
        raise Failed(f"{wrong:,} of {_ELEMENTS:,} sums are wrong on {device}")
    started = perf_counter()
    for _ in range(_ROUNDS):
        dist.all_reduce(total)
    total[0].item()  # Waits for the device.
    if rank == 0:
        rate = _ROUNDS * total.nbytes / (perf_counter() - started)
        (folder / "all_reduce.txt").write_text(f"exact, at {rate / 1e9:.3g} GB/s", encoding="utf-8")
    dist.destroy_process_group()
