"""What training minimises."""

from recipe_components.objectives.next_token import NextToken

__all__ = ["NextToken"]
