"""The global random number generators: Python's, NumPy's, torch's and the device's."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def derive_seed(*parts: object) -> int:
    """A seed that depends on all of `parts` and is unrelated to that of any other parts."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def fingerprint(state: dict[str, Any]) -> int:
    """A number that tells one `Generators.state_dict` from another."""
    of_torch = [own.numpy().tobytes() for own in state.values() if isinstance(own, torch.Tensor)]
    return derive_seed(state["python"], state["numpy"][1].tobytes(), state["numpy"][2:], of_torch)


def permutation(count: int, *seed_parts: object) -> np.ndarray:
    # NumPy promises that this older generator never changes, so a run resumes on the same order after an upgrade.
    return np.random.RandomState(derive_seed(*seed_parts) % 2**32).permutation(count)


class Generators:
    def __init__(self, device: torch.device = CPU) -> None:
        self.device = device
        self.accelerator = None if device.type == "cpu" else torch.get_device_module(device)

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if self.accelerator:
            self.accelerator.manual_seed(seed)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Whatever is drawn or seeded inside leaves no trace on later draws."""
        state = self.state_dict()
        try:
            yield
        finally:
            self.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
        if self.accelerator:
            state[self.device.type] = self.accelerator.get_rng_state(self.device)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"])
        if self.accelerator and self.device.type in state:
            self.accelerator.set_rng_state(state[self.device.type], self.device)
