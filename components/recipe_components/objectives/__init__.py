"""What training minimises."""

from recipe_components.objectives.distillation import Distillation
from recipe_components.objectives.dpo import DPO
from recipe_components.objectives.grpo import GRPO
from recipe_components.objectives.kto import KTO
from recipe_components.objectives.next_token import NextToken
from recipe_components.objectives.orpo import ORPO
from recipe_components.objectives.reward_model import RewardModel
from recipe_components.objectives.simpo import SimPO

__all__ = ["DPO", "GRPO", "KTO", "ORPO", "Distillation", "NextToken", "RewardModel", "SimPO"]
