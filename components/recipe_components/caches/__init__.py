"""What the caches hold, who is using it, and pruning. Nothing here imports torch."""
