"""Batched decoding. `lm.generation` is the way in."""
