"""Puts cases to a model, whether it writes or classifies."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from recipe_components.classification.labels import LabelPlaces, label_in, texts_in
from recipe_components.data.examples import BadRow, Row
from recipe_components.data.file_rows import hash_file
from recipe_components.data.prompt_digests import digest_of, digests_in
from recipe_components.data.prompt_encoding import key_of
from recipe_components.data.row_sets import RowSet
from recipe_components.data.shapes import Conversation
from recipe_components.evaluation.cases import Answer, Case, Words, sound
from recipe_components.evaluation.likelihood import Losses, ReplyEncoder, losses_by_case
from recipe_components.evaluation.metrics import Reads
from recipe_components.evaluation.reading import CaseReader, mark_right_choices, read_reply
from recipe_components.generation.decoding import Decoder, Request
from recipe_components.generation.labelling import label_inputs
from recipe_components.lm import GenerationSettings
from recipe_components.lm.generation import room_after
from recipe_components.models.info import context_in, position_limit, text_config
from recipe_engine import Mesh, RecipeError
from recipe_engine.errors import some
from recipe_engine.rng import derive_seed


class Task(Protocol):
    def read(self, row: Row, rows: RowSet) -> Case:
        """Make a case of a row, or raise `BadRow`."""

    def check(self, case: Case, model: nn.Module, reads: Collection[Reads]) -> None:
        """Raise `BadRow` if this model cannot be given the case."""

    def answers(
        self, cases: Sequence[Case], model: nn.Module, mesh: Mesh, reads: Collection[Reads]
    ) -> Iterator[tuple[int, Answer]]:
        """Yield each answer once it is whole, with its case's number. The caller turns gradients and dropout off."""


@dataclass
class Writing:
    """The task of a model that writes."""

    reader: CaseReader
    settings: GenerationSettings
    stop_strings: Sequence[str] = ()
    _encoders: dict[object, ReplyEncoder] = field(default_factory=dict)

    def read(self, row: Row, rows: RowSet) -> Case:
        return self.reader.read(row, rows)

    def check(self, case: Case, model: nn.Module, reads: Collection[Reads]) -> None:
        room_after(case.prompt_length, model, self.settings.max_new_tokens)
        if position_limit(model) and "likelihood" in reads:
            self._encoder_for(model).of_reference(case)
        if position_limit(model) and "choices" in reads:
            self._encoder_for(model).of_choices(case)

    def answers(
        self, cases: Sequence[Case], model: nn.Module, mesh: Mesh, reads: Collection[Reads]
    ) -> Iterator[tuple[int, Answer]]:
        answers, encoder = [Answer(right=case.right_choice) for case in cases], self._encoder_for(model)
        decoder = Decoder(model, self.reader.prompter.tokenizer, mesh, self.settings, self.stop_strings)
        losses = partial(losses_by_case, cases, model, mesh, self.settings.batch_size)
        passes = {
            "likelihood": _with_losses(losses(encoder.of_reference), answers),
            "choices": _with_picks(losses(encoder.of_choices), answers),
            "reply": self._with_replies(decoder, cases, answers),
        }
        *earlier, last = (own for name, own in passes.items() if name in reads)
        for own in earlier:
            deque(own, 0)
        return ((number, answers[number]) for number in last)

    def _encoder_for(self, model: nn.Module) -> ReplyEncoder:
        context = context_in(text_config(model))
        return self._encoders.setdefault(context, ReplyEncoder(self.reader.prompter, context))

    def _with_replies(self, decoder: Decoder, cases: Sequence[Case], answers: list[Answer]) -> Iterator[int]:
        prompter, prompts = self.reader.prompter, {}

        def request(number: int, case: Case) -> Request:
            prompt = self.reader.prompt_of(case)
            prompts[number] = prompt._replace(inputs={})
            return Request(prompt.inputs, case.seed)

        requests = sound(((case.place, partial(request, number, case)) for number, case in enumerate(cases)), False)
        for number, text, drawn in decoder.completions(requests, prompter.is_plain, prompter.shown_tokens):
            answer = answers[number]
            answer.completion, answer.words = read_reply(text, cases[number], prompts.pop(number), prompter)
            answer.is_cut, answer.tokens = drawn.is_cut, drawn.tokens
            yield number


def _with_losses(found: Losses, answers: list[Answer]) -> Iterator[int]:
    for number, losses in found:
        answers[number].loss, answers[number].label_tokens = (sum(own) for own in zip(*losses, strict=True))
        yield number


def _with_picks(found: Losses, answers: list[Answer]) -> Iterator[int]:
    for number, losses in found:
        answers[number].picked = int(np.argmin([loss for loss, _ in losses]))
        yield number


@dataclass
class Labelling:
    """The task of a classifier, whose texts are cut at `max_length` as those of its training data were."""

    tokenizer: Any
    max_length: int | None
    batch_size: int

    def read(self, row: Row, rows: RowSet) -> Case:
        case = Case(row.value, rows.place_of(row), texts_in(row.value, rows.fields[:-1]))
        try:
            case.reference = Words(label_in(row.value, rows.fields[-1]))
        except BadRow as error:
            case.lack = str(error)
        return case

    def check(self, case: Case, model: nn.Module, reads: Collection[Reads]) -> None:
        if "label" in reads and case.reference:
            places = LabelPlaces(_labels_of(model), takes_numbers=True)
            case.right_choice = places.of(case.reference.text)
            case.reference = Words(places.labels[case.right_choice])

    def answers(
        self, cases: Sequence[Case], model: Any, mesh: Mesh, reads: Collection[Reads]
    ) -> Iterator[tuple[int, Answer]]:
        # Texts of one length go together, since some models would see padding. A decoder needs its token even so.
        size = self.batch_size if getattr(model.config.get_text_config(), "pad_token_id", None) is not None else 1
        by_length, labels = defaultdict(list), _labels_of(model)
        for number, case in enumerate(cases):
            inputs = label_inputs(list(case.request), self.tokenizer, model, self.max_length)  # type: ignore[arg-type]
            by_length[inputs["input_ids"].shape[1]].append((number, inputs))
        for batch in (own[start : start + size] for own in by_length.values() for start in range(0, len(own), size)):
            inputs = {key: torch.cat([own[key] for _, own in batch]).to(mesh.device) for key in batch[0][1]}
            with mesh.autocast():
                picks = model(**inputs).logits.argmax(1).tolist()
            for (number, _), pick in zip(batch, picks, strict=True):
                right, label = cases[number].right_choice, labels[pick]
                yield number, Answer(label, Words(label), picked=pick, right=right, label_count=len(labels))


def _labels_of(model: Any) -> list[str]:
    return [label for _, label in sorted(model.config.id2label.items())]


def read_cases(task: Task, row_sets: Sequence[RowSet], seed: int, max_rows: int | None, skips_bad: bool) -> list[Case]:
    """Read the first rows, taking from each set in turn. A case's draws depend on the seed and on its row alone."""
    by_set = (zip(itertools.repeat(rows), rows) for rows in row_sets)
    found = itertools.islice(filter(None, itertools.chain.from_iterable(itertools.zip_longest(*by_set))), max_rows)
    cases = list(sound(((rows.place_of(row), partial(task.read, row, rows)) for rows, row in found), skips_bad))
    if not cases:
        raise RecipeError(f"{some(name for rows in row_sets for name in rows.names)}: there is no row to use.")
    mark_right_choices(cases)
    repeats: Counter[int] = Counter()  # Copies of a row get replies of their own, as whoever copies it would expect.
    for case in cases:
        repeats[content := key_of(case.row)] += 1
        case.seed = derive_seed("reply", seed, content, repeats[content])
    return cases


def prompt_digest(case: Case) -> int:
    """Return the hash that training data has for the same prompt."""
    images = [hash_file(path) for path in case.images]
    if isinstance(case.request, Conversation):
        reply = {"role": "assistant", "content": ""}
        return digests_in(Conversation([*case.request.messages, reply], None), images)[-1]
    return digest_of(case.request if isinstance(case.request, list) else [case.request or case.reply or ""], images)
