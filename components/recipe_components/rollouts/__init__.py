"""Sampling and scoring the replies that a step learns from."""

from recipe_components.rollouts.group_sampler import GroupSampler
from recipe_components.rollouts.groups import Group, Reply, batch_of

__all__ = ["Group", "GroupSampler", "Reply", "batch_of"]
