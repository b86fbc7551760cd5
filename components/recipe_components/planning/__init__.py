"""What a recipe will need, found without its weights. Only `recipe-run plan` uses it."""
