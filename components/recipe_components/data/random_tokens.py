"""Examples that need no files."""

import numpy as np
from pydantic import PositiveInt

from recipe_engine.rng import derive_seed


class RandomTokens:
    """Tokens drawn evenly, to try a model's speed and memory. There is nothing in them to learn.

    Args:
        vocab_size: Tokens are below this.
        sequence_length: The label tokens of each example.
        num_examples: In an epoch.
    """

    def __init__(
        self, seed: int, vocab_size: PositiveInt, sequence_length: PositiveInt = 1024, num_examples: PositiveInt = 1000
    ) -> None:
        self.seed, self.vocab_size, self.sequence_length = seed, vocab_size, sequence_length
        self.lengths = np.broadcast_to(sequence_length + 1, num_examples)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        generator = np.random.RandomState(derive_seed(self.seed, "tokens", range(len(self))[index]) % 2**32)
        return {"input_ids": generator.randint(self.vocab_size, size=self.sequence_length + 1)}
