"""Random numbers of its own for each of a step's micro-batches, so that the order of their passes is of no account."""

from typing import Any

import torch

from recipe_engine.rng import Generators, derive_seed, fingerprint


class Draws:
    """Hands out one step's streams. Where `are_apart` is false, the passes draw from the run's generators."""

    def __init__(self, generators: Generators, are_apart: bool) -> None:
        self.generators, self.are_apart = generators, are_apart
        self.handed_out: set[int] = set()
        self.were_used = False

    def next_stream(self) -> dict[str, Any] | None:
        """Return a state for the generators, which follows from the run's and from the micro-batch's position."""
        if not self.are_apart:
            return None
        with self.generators.preserved():
            # Of the host's alone, so that what a pass draws on the host is the same whatever the device.
            self.generators.seed(derive_seed(fingerprint(Generators().state_dict()), len(self.handed_out)))
            stream = self.generators.state_dict()
        self.handed_out.add(fingerprint(stream))
        return stream

    def take_back(self, streams: list[dict[str, Any] | None]) -> None:
        self.were_used = self.were_used or any(fingerprint(own) not in self.handed_out for own in streams if own)

    def end_step(self) -> None:
        """Move the run's generator on if the streams were used, so that the next step gets others."""
        if self.were_used:
            torch.rand((), device="cpu")
