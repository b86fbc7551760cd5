"""`recipe-run doctor`: checks of the user's own device against the CPU, and the rates that `plan` goes by."""

from recipe_components.doctor.examination import examine

__all__ = ["examine"]
