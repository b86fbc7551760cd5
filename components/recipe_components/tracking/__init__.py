"""What runs in a tracker's own process. Nothing here imports torch, and nothing is public: see `loggers`."""
