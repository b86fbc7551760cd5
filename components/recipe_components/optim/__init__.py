"""Optimizers, and what they are given."""

from recipe_components.optim.dion import Dion
from recipe_components.optim.muon import Dion2, Muon, NorMuon
from recipe_components.optim.param_groups import ParamGroups

__all__ = ["Dion", "Dion2", "Muon", "NorMuon", "ParamGroups"]
