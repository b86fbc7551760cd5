"""The log-likelihood of continuations, and whether greedy decoding would give them, from a few logits at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor, nn

from recipe_components.data.collating import packed
from recipe_components.evaluation.likelihood import in_batches
from recipe_components.lm import LanguageModel
from recipe_components.lm.chunked_loss import LogitTransform, tiling_on
from recipe_components.lm.generation import head_in_tiles
from recipe_components.lm.head import find_logit_transform
from recipe_components.models.info import head_of, text_config
from recipe_engine import Mesh, RecipeError

Tokens = tuple[int, ...]
# What the model is shown, and for how many of its last tokens the next one is asked about.
Window = tuple[Tokens, int]


class ContinuationScorer:
    """Takes hidden states from our language model, so packing and swap apply, and puts them through the head in chunks.

    `token_logprobs` would not tell which token is the likeliest, and LAMBADA's accuracy is about that.
    """

    def __init__(self, model: nn.Module, mesh: Mesh, vocabulary: int, batch_size: int) -> None:
        self.model, self.mesh, self.batch_size = model, mesh, batch_size
        self.lm = LanguageModel.of(model, mesh)
        self.rows_at_once = max(tiling_on(mesh.device).logits // vocabulary, 1)

    def scores(self, requests: Sequence[tuple[Tokens, int]]) -> Iterator[tuple[int, tuple[float, bool]]]:
        """Yield each request's number with its score. A request is all its tokens, and how many last ones count."""
        # Choices of one token, as in MMLU, differ only in a token that the model is never shown.
        askers: dict[Window, list[int]] = defaultdict(list)
        for number, (tokens, count) in enumerate(requests):
            if count:
                askers[tokens[:-1], count].append(number)
            else:
                yield number, (0.0, True)
        for batch in in_batches(askers, self.batch_size, lambda window: len(window[0])):
            places, owners, targets, start = list[int](), list[int](), list[int](), 0
            for window in batch:
                for number in askers[window]:
                    places += range(start, start + window[1])
                    owners += [number] * window[1]
                    targets += requests[number][0][-window[1] :]
                start += window[1]
            logprobs, are_greedy = self._at(batch, torch.tensor(places), torch.tensor(targets))
            numbers, counts = torch.tensor(owners).unique_consecutive(return_counts=True)
            parts = zip(logprobs.split(counts.tolist()), are_greedy.split(counts.tolist()), strict=True)
            for number, (own, greedy) in zip(numbers.tolist(), parts, strict=True):
                yield number, (float(own.sum()), bool(greedy.all()))

    def _at(self, batch: Sequence[Window], places: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probability of each target, and whether it is the likeliest, at its place among the asked."""
        logprobs, are_greedy = torch.zeros(len(places), dtype=torch.float64), torch.zeros(len(places), dtype=torch.bool)
        start = 0
        for logits in self._logits(batch):
            is_here = (start <= places) & (places < start + len(logits))
            rows, tokens = (places[is_here] - start).to(logits.device), targets[is_here].to(logits.device)
            logprobs[is_here] = (logits[rows, tokens] - logits.logsumexp(1)[rows]).cpu().double()
            are_greedy[is_here] = (logits.argmax(1)[rows] == tokens).cpu()
            start += len(logits)
        return logprobs, are_greedy

    def _logits(self, batch: Sequence[Window]) -> Iterator[Tensor]:
        if transform := self._transform:
            yield from (transform.in_place(self._head(own)) for own in self._states(batch).split(self.rows_at_once))
            return
        for tokens, count in batch:
            yield from (own.float() for own in self._stock_logits(tokens, count).split(self.rows_at_once))

    def _states(self, batch: Sequence[Window]) -> Tensor:
        states = self.lm.hidden_states(packed([{"input_ids": tokens} for tokens, _ in batch]))
        return torch.cat([own[-count:] for own, (_, count) in zip(states, batch, strict=True)])

    def _head(self, states: Tensor) -> Tensor:
        head = head_of(self.model)
        assert head
        with head_in_tiles(self.model), self.mesh.autocast():
            return head(states).float()

    def _stock_logits(self, tokens: Tokens, count: int) -> Tensor:
        narrowed = {"logits_to_keep": count} if "logits_to_keep" in self.lm.arguments else {}
        inputs = {"input_ids": torch.tensor([tokens], device=self.mesh.device), **self.lm.fixed_arguments, **narrowed}
        with head_in_tiles(self.model), self.mesh.autocast():
            output = self.model(**inputs)
        return getattr(output, "logits", output)[0, -count:]

    @cached_property
    def _transform(self) -> LogitTransform | None:
        """What the model does to its head's output. If that is unknown, it has to make each example's logits itself."""
        if self.lm.logit_transform:
            return self.lm.logit_transform
        with suppress(RecipeError):  # The probe passes over a head that has an adapter, which works here all the same.
            raw = self._head(self._states([(tokens := (1, 2, 3, 4), 4)])).to(self.mesh.dtype)
            return find_logit_transform(text_config(self.model), raw, self._stock_logits(tokens, 4))
        return None
