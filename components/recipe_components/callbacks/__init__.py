"""Things done between the parts of a step."""

from recipe_components.callbacks.control_files import SaveFile, StopFile
from recipe_components.callbacks.early_stopping import EarlyStopping
from recipe_components.callbacks.expert_load import ExpertLoad
from recipe_components.callbacks.grad_norm import ClipGradNorm, GradNorm
from recipe_components.callbacks.limits import MemoryLimit, TimeLimit
from recipe_components.callbacks.non_finite import SkipNonFinite
from recipe_components.callbacks.signals import StopOnSignal

__all__ = [
    "ClipGradNorm",
    "EarlyStopping",
    "ExpertLoad",
    "GradNorm",
    "MemoryLimit",
    "SaveFile",
    "SkipNonFinite",
    "StopFile",
    "StopOnSignal",
    "TimeLimit",
]
