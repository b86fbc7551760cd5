"""What is asked of a generation, and how far each prompt has come."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class GenerationSettings:
    """How prompts are continued.

    Attributes:
        max_new_tokens: Where a reply is cut off.
        temperature: At 0, decoding is greedy.
        stop_tokens: Tokens that end a reply, besides those of the model's generation config.
        batch_size: The most prompts that go through the model together. Fewer do if their KV cache would not fit.
        context: How many of the latest tokens a model with no KV cache is shown. By default, all.
        vocabulary: How many tokens such a model may choose from, if its head is padded beyond the tokenizer's.
        seed: With one, a reply's draws depend only on it and on the prompt's place in the list. Without, they come
            from torch's global generator.
        logits_processors: Whether to apply those that the model's generation config asks for, such as `top_k` and
            `repetition_penalty`. Without them, tokens are drawn from the model's own distribution at the temperature.
        logprobs: Keep each token's log-probability and entropy at the temperature, before any logits processor. It
            needs a temperature and seeds.
    """

    max_new_tokens: int = 256
    temperature: float = 0.0
    stop_tokens: Collection[int] = ()
    batch_size: int = 64
    context: int | None = None
    vocabulary: int | None = None
    seed: int | None = None
    logits_processors: bool = True
    logprobs: bool = False

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise ValueError(f"batch_size is {self.batch_size}. It must be at least 1.")
        if self.logprobs and not self.temperature:
            raise ValueError("logprobs are those of the draws, so they need a temperature above 0.")


@dataclass(eq=False)
class Row:
    """A prompt and its reply so far.

    Attributes:
        inputs: The model's arguments for this row alone.
        room: The most tokens that the reply may have.
        is_complete: Gets the reply after each token, and tells whether it ends there. If memory runs out, the row
            starts again.
        generator: The source of its draws, or None for the global one.
        processors: The logits processors that look at its own tokens.
        measures: The log-probability and the entropy at each token, if the settings ask for them.
    """

    number: int
    inputs: Mapping[str, Any]
    room: int
    seed: int | None = None
    is_complete: Callable[[list[int]], bool] | None = None
    tokens: list[int] = field(default_factory=list)
    has_stopped: bool = False
    generator: torch.Generator | None = None
    processors: list[Callable[[Tensor, Tensor], Tensor]] = field(default_factory=list)
    measures: list[tuple[float, float]] = field(default_factory=list)

    @cached_property
    def prompt(self) -> list[int]:
        return self.inputs["input_ids"][0].tolist()

    @cached_property
    def media(self) -> dict[str, Any]:
        """Its inputs besides the tokens, such as `pixel_values`."""
        return {name: item for name, item in self.inputs.items() if name not in ("input_ids", "attention_mask")}

    @cached_property
    def media_bytes(self) -> int:
        return sum(item.nbytes for item in self.media.values() if isinstance(item, Tensor))

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def greatest_length(self) -> int:
        return len(self.prompt) + self.room

    @property
    def is_finished(self) -> bool:
        return self.has_stopped or len(self.tokens) >= self.room
