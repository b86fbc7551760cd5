"""Optimizers, and what they are given."""

from recipe_components.optim.automagic import Automagic
from recipe_components.optim.dion import Dion
from recipe_components.optim.generic import GenericOptim
from recipe_components.optim.gradient_release import GradientRelease
from recipe_components.optim.local_steps import LocalSteps
from recipe_components.optim.metrics import OptimizerFigures
from recipe_components.optim.muon import Dion2, Muon, NorMuon
from recipe_components.optim.param_groups import ParamGroups
from recipe_components.optim.per_parameter import KahanSummation, StateOnHost
from recipe_components.optim.schedule_free import ScheduleFree
from recipe_components.optim.sparse import DeMo, SparseLoCo

__all__ = [
    "Automagic",
    "DeMo",
    "Dion",
    "Dion2",
    "GenericOptim",
    "GradientRelease",
    "KahanSummation",
    "LocalSteps",
    "Muon",
    "NorMuon",
    "OptimizerFigures",
    "ParamGroups",
    "ScheduleFree",
    "SparseLoCo",
    "StateOnHost",
]
