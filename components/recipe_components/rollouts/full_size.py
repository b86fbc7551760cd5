"""Stands in for replies that are not sampled yet, so that memory and micro-batches can be planned for the longest."""

from collections.abc import Iterable, Iterator, Mapping

from recipe_components.data.examples import PromptRow
from recipe_components.rollouts.groups import Group, Reply, batch_of
from recipe_engine import Batch, Loader, RecipeError, Span
from recipe_engine.declarations import LoaderInfo


class FullSizeLoader:
    """Gives a loader's prompts, each with a group of placeholders that are as long as a reply can be."""

    def __init__(self, prompts: Loader, group_size: int, max_new_tokens: int, positions: int | None) -> None:
        self.prompts, self.info = prompts, LoaderInfo(prompts)
        self.group_size, self.max_new_tokens, self.positions = group_size, max_new_tokens, positions
        self.dataset, self.unit, self.may_pad = self.info.dataset, self.info.unit, self.info.may_pad

    def __len__(self) -> int:
        return len(self.prompts)

    def read(self, spans: Iterable[Span]) -> Iterator[Batch]:
        for batch in self.prompts.read(spans):
            if not (isinstance(batch, Mapping) and "prompts" in batch):
                raise RecipeError("rollouts: a batch has no `prompts`. Use PromptDataset, with the default dataloader.")
            prompts = batch["prompts"]
            if origins := batch.get("example_origins"):
                prompts = [prompt | {"origin": origin} for prompt, origin in zip(prompts, origins, strict=True)]
            yield batch_of([self._placeholders(*item) for item in enumerate(prompts)]) | {"prompts": prompts}

    def lengths_in(self, span: Span) -> list[int] | None:
        """Count a prompt once for each reply, since not every model can share it."""
        lengths = self.info.lengths_in(span) if self.info.lengths_in else None
        return lengths and [self.group_size * (own + self._room_after(own)) for own in lengths]

    def _placeholders(self, number: int, prompt: PromptRow) -> Group:
        """No two begin alike, and none has the mean reward. Either would spare work."""
        size = self._room_after(len(prompt["input_ids"]))
        replies = [Reply([member] * size, [0.0] * size, reward=float(member == 0)) for member in range(self.group_size)]
        return Group(number, prompt, replies)

    def _room_after(self, length: int) -> int:
        return min(self.max_new_tokens, self.positions - length) if self.positions else self.max_new_tokens
