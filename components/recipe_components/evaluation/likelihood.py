"""How likely a model finds a given reply. Its tokens and labels are those that training would give it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from torch import nn

from recipe_components.data.collating import packed
from recipe_components.data.encoding import RowEncoder
from recipe_components.data.examples import IGNORE_INDEX, BadRow, Example, Row
from recipe_components.data.image_encoding import ImageRowEncoder, model_inputs
from recipe_components.data.image_files import ImageFiles
from recipe_components.data.image_rows import MARK
from recipe_components.data.lengths import SPLIT_OR_TRUNCATE, LengthLimits
from recipe_components.data.prompter import Prompter
from recipe_components.data.shapes import Conversation, ShapeReader
from recipe_components.evaluation.cases import Case, sound
from recipe_components.lm import LanguageModel
from recipe_engine import ContextLength, Mesh

_BATCH_TOKENS = 2048
# Running text is cut into pieces no longer than this, since a context may be far more than the memory holds.
_LONGEST_PIECE = 4096


T = TypeVar("T")
# For each case by its number, each example's summed negative log-likelihood and the number of its label tokens.
Losses = Iterator[tuple[int, list[tuple[float, int]]]]


def losses_by_case(
    cases: Sequence[Case], model: nn.Module, mesh: Mesh, batch_size: int, encode: Callable[[Case], list[Example]]
) -> Losses:
    lm, by_case = LanguageModel.of(model, mesh), sound(((own.place, partial(encode, own)) for own in cases), False)
    examples = ((number, example) for number, own in enumerate(by_case) for example in own)
    scored = (
        (number, (-float(logprobs.cpu().double().sum()), len(logprobs)))
        for batch in in_batches(examples, batch_size, lambda pair: len(pair[1]["input_ids"]))
        for (number, _), logprobs in zip(batch, lm.token_logprobs(packed([own for _, own in batch])), strict=True)
    )
    for number, own in itertools.groupby(scored, lambda pair: pair[0]):
        yield number, [loss for _, loss in own]


def in_batches(items: Iterable[T], batch_size: int, tokens_of: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    for item in items:
        if batch and (len(batch) == batch_size or sum(map(tokens_of, (*batch, item))) > _BATCH_TOKENS):
            yield batch
            batch = []
        batch.append(item)
    yield from [batch] if batch else ()


class ReplyEncoder:
    """Makes examples of a case's prompt with a reply, or raises `BadRow` if they are longer than a strict context."""

    def __init__(self, prompter: Prompter, context: ContextLength | None) -> None:
        self.prompter, self.context = prompter, context
        self._encoder = cache(self._new_encoder)

    def of_reference(self, case: Case) -> list[Example]:
        return list(case.examples) or self._examples(case, case.reply)

    def of_choices(self, case: Case) -> list[Example]:
        """A reply counts with its stop token. Plain text may go on after a choice, so there it counts without."""
        if isinstance(case.request, Conversation):
            return [self._examples(case, {"role": "assistant", "content": text})[-1] for text in case.choices]
        examples = [self._examples(case, text)[-1] for text in case.choices]
        for example in examples if self.prompter.tokenizer.eos_token_id is not None else ():
            example["labels"][-1] = IGNORE_INDEX
        return examples

    def _examples(self, case: Case, reply: Any) -> list[Example]:
        encoder = self._encoder(case.request is None, case.image_files)
        if isinstance(case.request, Conversation):
            messages = [own | {"content": _placeholders(own["content"])} for own in (*case.request.messages, reply)]
            row: dict[str, Any] = {"messages": messages, "tools": case.request.tools}
        else:
            row = {"prompt": _placeholders(str(case.request)), "completion": reply} if case.request else {"text": reply}
        if case.images:
            row["images"] = [str(path) for path in case.images]
        (encoded,), tally = encoder.encode([Row(row, 0, 0)])
        if tally.bad_rows:
            raise BadRow(str(tally.bad_rows[0][-1]).partition(" Set max_length")[0])
        for example in encoded.examples:
            example.pop("note", None)
        if case.images and isinstance(encoder, ImageRowEncoder):
            example = encoded.examples[-1]
            example["image_inputs"] = model_inputs(encoder.inputs, example["input_ids"], len(case.images))
        return encoded.examples

    def _new_encoder(self, is_running_text: bool, files: ImageFiles | None) -> RowEncoder:
        own, context = self.prompter.prompting, self.context
        piece_length = own.context or min(context.tokens if context else _LONGEST_PIECE, _LONGEST_PIECE)
        limits = LengthLimits(piece_length if is_running_text else None, SPLIT_OR_TRUNCATE, context)
        shapes, processor = ShapeReader({}, {}), self.prompter.processor
        plain = RowEncoder(self.prompter.tokenizer, shapes, "last_reply", limits, own.variables, own.drops_reasoning)
        return ImageRowEncoder(plain, processor, files, [Path()], ["images"]) if files and processor else plain


def _placeholders(text: str) -> str:
    return text.replace(MARK, "<image>")
