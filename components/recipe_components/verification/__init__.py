"""Checks that what has left a run behaves as the run's model does."""

from recipe_components.verification.comparing import verify

__all__ = ["verify"]
