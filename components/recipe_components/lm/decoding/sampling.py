"""Chooses each row's next token, as transformers would for that row alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recipe_components.lm.decoding.rows import GenerationSettings, Row
from recipe_components.models.info import ModelInfo
from recipe_engine import Mesh
from recipe_engine.mesh import sent_to

# These look at nothing but the logits, so one call serves the whole batch.
_BLIND_TO_TOKENS = ("TemperatureLogitsWarper", "TopKLogitsWarper", "TopPLogitsWarper", "MinPLogitsWarper")


class Sampler:
    """Applies the logits processors, and then decodes greedily or draws. `settings` has all the stop tokens."""

    def __init__(self, model: nn.Module, mesh: Mesh, settings: GenerationSettings) -> None:
        self.model, self.mesh, self.settings = model, mesh, settings
        self.follows_config = bool(settings.logits_processors and ModelInfo(model).generation_config)
        self.has_own_processors = self.follows_config
        self.shared: list[Callable[[Any, Tensor], Tensor]] = []
        if settings.temperature and not self.follows_config:
            self.shared = [lambda tokens, logits: logits / settings.temperature]

    def start(self, row: Row) -> None:
        """Take a row to the beginning of its reply."""
        row.tokens, row.measures, row.has_stopped = [], [], False
        if self.settings.temperature and row.seed is not None:
            row.generator = torch.Generator(self.mesh.device).manual_seed(row.seed)
        if self.has_own_processors:
            row.processors, self.shared = self._stock_processors(row), []
            while row.processors and type(row.processors[-1]).__name__ in _BLIND_TO_TOKENS:
                self.shared.insert(0, row.processors.pop())
            self.has_own_processors = bool(row.processors)

    def _stock_processors(self, row: Row) -> list[Any]:
        """Have `generate` prepare for this row, and hand over its processors in place of decoding."""
        from transformers import GenerationMixin

        tokens, temperature = sent_to(torch.tensor([row.prompt]), self.mesh.device), self.settings.temperature
        processors = GenerationMixin.generate(
            self.model,
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            **({"temperature": temperature} if temperature else {}),
            do_sample=bool(temperature),
            max_new_tokens=row.room,
            max_length=None,
            eos_token_id=list(self.settings.stop_tokens) or None,
            pad_token_id=next(iter(self.settings.stop_tokens), 0),
            stop_strings=None,
            num_beams=1,
            num_return_sequences=1,
            use_cache=False,
            custom_generate=lambda model, input_ids, logits_processor, **others: logits_processor,
        )
        return list(processors)

    def choose(self, rows: Sequence[Row], logits: Tensor) -> list[int]:
        """Return the next token of each row. The host waits for the device once."""
        scores = self._processed(rows, logits)
        if not self.settings.temperature:
            return scores.argmax(-1).tolist()
        chances = zip(rows, scores.softmax(-1), strict=True)
        return torch.cat([own.multinomial(1, generator=row.generator) for row, own in chances]).tolist()

    def _processed(self, rows: Sequence[Row], logits: Tensor) -> Tensor:
        scores = logits.to(torch.float32, copy=self.has_own_processors)
        for place, row in enumerate(rows if self.has_own_processors else ()):
            own, tokens = scores[place : place + 1], sent_to(torch.tensor([row.prompt + row.tokens]), scores.device)
            for processor in row.processors:
                own = processor(tokens, own)
            scores[place : place + 1] = own
        for processor in self.shared:
            scores = processor(None, scores)
        return scores

    def agreed(self, tokens: list[int]) -> list[int]:
        """A rank that rounded its way to another token could stop alone, and leave the rest waiting."""
        return self.mesh.ranks.gather(tokens)[0] if self.mesh.splits_model else tokens

    def extend(self, rows: Sequence[Row], tokens: Sequence[int]) -> None:
        for row, token in zip(rows, tokens, strict=True):
            row.tokens.append(token)
            is_complete = row.is_complete is not None and row.is_complete(row.tokens)
            row.has_stopped = is_complete or token in self.settings.stop_tokens
