"""The page that `recipe-run report` writes. Nothing here imports torch, and nothing is public."""
