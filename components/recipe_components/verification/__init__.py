"""Checks that what has left a run behaves as the run's model does."""

from recipe_components.verification.findings import Findings
from recipe_components.verification.verify import NotVerifiable, verify

__all__ = ["Findings", "NotVerifiable", "verify"]
