"""Sweeps: a grid of overrides, each point of which is an ordinary run in a process of its own."""
