"""A prompt with its sampled replies, and the batch that those make."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from recipe_components.data.collating import packed
from recipe_components.data.examples import IGNORE_INDEX, Outcome, PromptRow


@dataclass
class Reply:
    """One sample.

    Attributes:
        tokens: Those that were drawn. The last is the stop token, unless the reply was cut off or met a stop string.
        logprobs: Each token's, at the temperature.
        entropy: The sum, over its tokens, of the entropy of what each was drawn from.
        scores: What each reward gave it, by name. None where that does not apply.
        reward: Their weighted sum. None if none applies.
    """

    tokens: list[int]
    logprobs: list[float]
    text: str = ""
    is_cut: bool = False
    entropy: float = 0.0
    scores: dict[str, float | None] = field(default_factory=dict)
    reward: float | None = None


@dataclass
class Group:
    """The replies to one prompt. `number` tells it from the step's other groups."""

    number: int
    prompt: PromptRow
    replies: list[Reply]


def batch_of(groups: Sequence[Group], temperature: float = 1.0, is_fresh: bool = True) -> dict[str, Any]:
    """Make a micro-batch with an example for each reply, whose tokens are its labels.

    Args:
        is_fresh: The model's weights are still those that drew the replies.
    """
    examples, outcomes = [], []
    for group in groups:
        prompt = group.prompt["input_ids"]
        for reply in group.replies:
            examples.append({"input_ids": prompt + reply.tokens, "labels": [IGNORE_INDEX] * len(prompt) + reply.tokens})
            outcome = Outcome(
                group=group.number,
                reward=reply.reward,
                is_cut=reply.is_cut,
                logprobs=reply.logprobs,
                temperature=temperature,
                is_fresh=is_fresh,
            )
            outcomes.append(outcome)
    origins = [group.prompt["origin"] for group in groups if "origin" in group.prompt for _ in group.replies]
    return packed(examples) | {"example_outcomes": outcomes} | ({"example_origins": origins} if origins else {})
