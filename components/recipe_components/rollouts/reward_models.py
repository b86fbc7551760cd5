"""Scores replies with an entry of `models`, which reads them in its own tokenizer and chat template."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from recipe_components.data.chat.template import ChatTemplate
from recipe_components.data.collating import packed
from recipe_components.data.examples import BadRow
from recipe_components.data.shapes import Conversation
from recipe_components.data.tokenizing import TextTokenizer
from recipe_components.evaluation.cases import Answer, Case
from recipe_components.lm.scorer import Scorer
from recipe_components.models.info import position_limit
from recipe_components.models.passes import Passes
from recipe_engine import RecipeError
from recipe_engine.mesh import moved_to
from recipe_engine.rng import Generators

_GROUPS_TOGETHER = 8


class RewardModel:
    """Reads a conversation as the objective of that name trains a model to, with each group's prompt computed once."""

    def __init__(self, name: str, model: nn.Module, tokenizer: Any) -> None:
        self.name, self.tokenizer, self.texts = name, tokenizer, TextTokenizer(tokenizer)
        self.scorer = Scorer(model)
        self.scorer.require_causal(f"models.{name}")
        self.template = ChatTemplate(tokenizer, {}) if tokenizer.chat_template else None

    @torch.no_grad()
    def scores(self, groups: Sequence[tuple[Case, Sequence[Answer]]]) -> list[float]:
        """Under swap, all the groups go through a block while it is there."""
        mesh, found = self.scorer.mesh, list[float]()
        batches = [packed([{"input_ids": self._tokens(case, own)} for own in answers]) for case, answers in groups]
        for start in range(0, len(batches), _GROUPS_TOGETHER):
            works = [partial(self._scored, batch) for batch in batches[start : start + _GROUPS_TOGETHER]]
            with Passes(Generators(mesh.device), [None] * len(works)) as passes, mesh.autocast():
                found += torch.cat(passes.run(works)).tolist()
        return found

    def _scored(self, batch: dict[str, Any]) -> Tensor:
        inputs, reading = moved_to(self.scorer.request_scores(batch), self.scorer.mesh.device)
        return self.scorer.scores_in(self.scorer.model(**inputs), reading)

    def _tokens(self, case: Case, answer: Answer) -> list[int]:
        try:
            tokens = (
                self._of_chat(case.request, answer)
                if isinstance(case.request, Conversation)
                else self._of_text(case, answer)
            )
            if (most := position_limit(self.scorer.model)) and len(tokens) > most:
                raise BadRow(f"they have {len(tokens):,} tokens, and it has {most:,} positions. Lower max_new_tokens.")
        except BadRow as error:
            raise RecipeError(f"models.{self.name} cannot read {case.place} with a reply: {error}") from error
        return tokens

    def _of_chat(self, request: Conversation, answer: Answer) -> list[int]:
        if not self.template:
            raise BadRow("the row is a conversation, and the model has no chat template. Name one that has.")
        messages = [*request.messages, {"role": "assistant", "content": answer.completion}]
        return self.texts.tokens(self.template.render(messages, request.tools))

    def _of_text(self, case: Case, answer: Answer) -> list[int]:
        tokens, opening, end = (
            self.texts.tokens(f"{case.prompt}{answer.completion}"),
            self.texts.opening,
            self.tokenizer.eos_token_id,
        )
        return [*(() if tokens[: len(opening)] == opening else opening), *tokens, *(() if end is None else [end])]
