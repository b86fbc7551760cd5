"""The steps of a run, and the learning rate at each."""

from recipe_components.schedule.lr import ConstantLR, LRSchedule
from recipe_components.schedule.steps import StepScheduler

__all__ = ["ConstantLR", "LRSchedule", "StepScheduler"]
