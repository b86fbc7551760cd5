"""What `recipe-run list`, docs/reference.md and docs/recipe.schema.json say, read from signatures and docstrings."""
