"""Callbacks that look inside a run and change nothing. Each writes to the run's diagnostics/ folder."""

from recipe_components.diagnostics.activations import ActivationStats
from recipe_components.diagnostics.batches import SaveBatches, read_batches
from recipe_components.diagnostics.flops import Flops
from recipe_components.diagnostics.machine import Energy, MemoryUse
from recipe_components.diagnostics.parameters import ParameterStats
from recipe_components.diagnostics.profilers import NVTX, Trace
from recipe_components.diagnostics.times import StepTimes

__all__ = [
    "NVTX",
    "ActivationStats",
    "Energy",
    "Flops",
    "MemoryUse",
    "ParameterStats",
    "SaveBatches",
    "StepTimes",
    "Trace",
    "read_batches",
]
