"""From rows to the cases of a model that writes, by the same way that training data takes."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from recipe_components.data.examples import BadRow, MarkedText, Row
from recipe_components.data.fields import as_text, by_folded_name, folded
from recipe_components.data.image_rows import IMAGE_FIELDS, MARK, Parted, part
from recipe_components.data.messages import Tools, as_list
from recipe_components.data.preference_rows import PreferenceReader
from recipe_components.data.prompt_rows import PromptReader
from recipe_components.data.prompter import Prompt, Prompter
from recipe_components.data.prompting import Prompting
from recipe_components.data.row_sets import RowSet
from recipe_components.data.shapes import SHAPES, Conversation, ShapeReader
from recipe_components.data.typed_text import as_prompt_and_completion
from recipe_components.evaluation.cases import Case, Words
from recipe_engine.errors import some

log = logging.getLogger(__name__)

# Test sets often keep what is right under such a name, which no shape of training data has beside this prompt.
_REFERENCE_FIELDS = ("reference", "answer", "target", "label")
_REPLY_FIELDS = ("completion", "response", "output", "solution")


class CaseReader:
    """The first row decides whether prompts go through the chat template, as its shape would in training.

    Args:
        takes_texts: A row with nothing but `text` is a request as someone would type it, and not running text.
    """

    def __init__(
        self,
        prompting: Prompting,
        tokenizer: Any,
        processor: Any,
        plain: bool = False,
        system: str | None = None,
        tools: Tools = None,
        takes_texts: bool = False,
    ) -> None:
        self.prompter = Prompter(prompting, tokenizer, processor, plain)
        self.system, self.tools, self.takes_texts = system, tools, takes_texts
        self.is_kind_settled = plain

    def read(self, row: Row, rows: RowSet) -> Case:
        if not isinstance(row.value, dict):
            raise row.value if isinstance(row.value, BadRow) else BadRow("a row must be an object.")
        case, fields = Case(row.value, rows.place_of(row)), by_folded_name(row.value)
        if self.takes_texts and _is_typed(fields, rows.shapes):
            case.request = self.prompter.read(as_text(fields["text"], "text"), self.system, self.tools)
            return self._measured(case)
        shapes = _shapes_for(fields, rows.shapes)
        if rows.chosen is None:  # A data set's own rows are read just as it has read them.
            fields = _as_before_generation(fields, shapes)
        value = (
            fields if self._keeps_label(fields, shapes) else {name: fields[name] for name in fields if name != "label"}
        )
        parted = part(value, rows.images.fields, shapes.sources) if rows.images else _without_images(value, shapes)
        if isinstance(shapes, PreferenceReader) and (preference := shapes.preference_in(parted.row)):
            case.is_undesirable = "chosen" not in preference.sides
        request, images = self._with_reply(case, parted, shapes)
        if rows.images:
            case.image_files, folder = rows.images.files, rows.images.folders[row.file]
            case.images = [rows.images.files.locate(image, folder) for image in images]
        case.choices = _choices_in(fields)
        if request is None:
            return case
        self._settle_kind(isinstance(request, str))
        case.request = self.prompter.completed(request, self.system, self.tools)
        name = next((own for own in (*_REPLY_FIELDS, *_REFERENCE_FIELDS) if own in fields), "")
        if case.reply is None and name in _REFERENCE_FIELDS and not case.is_undesirable:
            try:
                text = as_text(fields[name], name)
                reply = text if isinstance(request, str) else {"role": "assistant", "content": text}
                case.reply, case.lack = reply if text.strip() else None, f"the {name} is empty. Fill it in."
            except BadRow as error:
                case.lack = str(error)
        case.reference = None if case.reply is None else words_of(case.reply, self.prompter)
        return self._measured(case)

    def _keeps_label(self, fields: dict[str, Any], shapes: ShapeReader) -> bool:
        """Here a label is the right answer, unless it may say whether the row's own reply is a good one."""
        if "label" in shapes.sources:
            return True
        # In other data, 0 and 1 are more often a class or the place of a choice.
        may_be_mark = folded(fields.get("label")) in ("true", "false") or self.prompter.style.is_preference
        return may_be_mark and isinstance(shapes, PreferenceReader) and bool(shapes.preference_in(fields))

    def _with_reply(
        self, case: Case, parted: Parted, shapes: ShapeReader
    ) -> tuple[Conversation | str | None, list[Any]]:
        """Give the case the row's last reply, and return what comes before that, with its images."""
        asked = shapes.read_prompt(parted.row, self.prompter.is_plain)
        try:
            whole, images = parted.placed(shapes.read(parted.row).content)
        except BadRow as error:
            case.lack = str(error).replace(", so there is nothing to learn", "")
            placed, images = parted.placed(MarkedText(asked, []) if isinstance(asked, str) else asked)
            return placed.text if isinstance(placed, MarkedText) else placed, images  # type: ignore[return-value]
        if isinstance(whole, MarkedText):
            start = whole.spans[0][0] or whole.text.rfind(MARK) + 1
            case.reply = whole.text[start:]
            return whole.text[:start] or (whole.text if self.takes_texts else None), images
        assert isinstance(whole, Conversation)
        if not (whole.messages and whole.messages[-1]["role"] == "assistant"):
            return whole, images
        case.reply = {key: item for key, item in whole.messages[-1].items() if key != "weight"}
        return Conversation(whole.messages[:-1], whole.tools), images

    def _settle_kind(self, is_plain: bool) -> None:
        own, was_settled, self.is_kind_settled = self.prompter, self.is_kind_settled, True
        if was_settled or is_plain == own.is_plain or not (is_plain or own.tokenizer.chat_template):
            return
        if own.prompting.style.shape or own.prompting.is_pretraining:
            kinds = ("conversations", "plain text")
            log.warning(f"The rows are {kinds[is_plain]}, and the model was trained on {kinds[not is_plain]}.")
        prompting = replace(own.prompting, style=replace(own.style, is_plain=is_plain), is_pretraining=False)
        self.prompter = Prompter(prompting, own.tokenizer, own.processor, False)

    def _measured(self, case: Case) -> Case:
        """Find whatever is wrong with the prompt now, before a model is loaded."""
        if self.prompter.is_plain and (self.system is not None or self.tools):
            raise BadRow("the row is plain text, which has no place for a system message or tools. Leave those out.")
        case.prompt_length = self.prompt_of(case).inputs["input_ids"].shape[1]
        return case

    def prompt_of(self, case: Case) -> Prompt:
        assert isinstance(case.request, Conversation | str)
        images = [case.image_files.read(path) for path in case.images] if case.image_files else []
        return self.prompter.prompt(case.request, images)


def words_of(reply: Any, prompter: Prompter) -> Words:
    if isinstance(reply, str):
        return Words(reply.strip())
    calls = [call["function"] for call in reply.get("tool_calls", ())]
    return Words(prompter.without_reasoning(reply).strip(), calls)


def read_reply(text: str, case: Case, prompt: Prompt, prompter: Prompter) -> tuple[str, Words]:
    """Return what the model has written after a case's prompt, and its words."""
    if isinstance(case.request, Conversation):
        return text, words_of(prompter.parse(text, prompt).message, prompter)
    if case.prompt.endswith(" ") and not prompt.text.endswith(" "):
        text = text.removeprefix(" ")  # The model was left to write the prompt's last space itself.
    return text, words_of(text, prompter)


def mark_right_choices(cases: Sequence[Case]) -> None:
    """The references name choices by their text, by a letter or by a place from 0: whichever way fits them all."""
    own = [(case, case.reference.text) for case in cases if case.choices and case.reference]
    ways = [[way(text, case.choices) for case, text in own] for way in (_by_text, _by_letter, _by_place)]
    best = min(ways, key=lambda places: places.count(None))
    for (case, text), place, counted in zip(own, best, ways[-1], strict=True):
        how = "by its text, by a letter or by its place from 0, in the same way as the other rows"
        case.right_choice, case.lack = (
            place,
            f"the reference, {text[:80]}, is none of {some(case.choices)}. Name one {how}.",
        )
        is_number = any(type(by_folded_name(case.row).get(name)) is int for name in _REFERENCE_FIELDS)
        if is_number and None not in ways[-1] and place != counted:
            case.right_choice = None
            case.lack = (
                f"the reference, {text}, is both a choice and a place. Write a choice in quotes, or use a letter."
            )


def _by_text(text: str, choices: Sequence[str]) -> int | None:
    return next((place for place, choice in enumerate(choices) if choice.strip() == text), None)


def _by_letter(text: str, choices: Sequence[str]) -> int | None:
    place = ord(text.upper()) - ord("A") if re.fullmatch("[A-Za-z]", text) else len(choices)
    return place if place < len(choices) else None


def _by_place(text: str, choices: Sequence[str]) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,4}", text) and int(text) < len(choices) else None


def _choices_in(fields: dict[str, Any]) -> list[str]:
    choices = fields.get("choices")
    with suppress(BadRow):  # Then it is some other field, and only the metric that needs choices objects.
        listed = as_list(choices.get("text") if isinstance(choices, dict) else choices, "choices")
        return [as_text(choice, "a choice") for choice in listed]
    return []


def _is_typed(fields: dict[str, Any], shapes: ShapeReader) -> bool:
    """Tell whether a row's `text` is all that it has to prompt with."""
    prompting = {*(shape.required[0] for shape in SHAPES), *IMAGE_FIELDS, *shapes.sources}
    return fields.keys() == {"text"} or (fields.keys() & prompting == {"text"} and "text" not in shapes.sources)


def _as_before_generation(fields: dict[str, Any], shapes: ShapeReader) -> dict[str, Any]:
    """Take out a `completion` that is a model's own, or it would be scored against itself. Write objects as JSON."""
    own = {name for name in fields.keys() - shapes.sources if name in (*_REFERENCE_FIELDS[:-1], "response")}
    fields = fields | {
        name: json.dumps(fields[name], ensure_ascii=False, default=str)
        for name in own
        if isinstance(fields[name], dict)
    }
    if "original_completion" in fields:
        return fields | {"completion": fields["original_completion"]}
    is_generated = own and "completion" not in shapes.sources
    return {name: item for name, item in fields.items() if not (is_generated and name == "completion")}


def _shapes_for(fields: dict[str, Any], shapes: ShapeReader) -> ShapeReader:
    """A row may do without the training data's own names, but not without wording that the model was trained on."""
    if shapes.columns and not shapes.formats and not shapes.sources & fields.keys():
        return (PromptReader if isinstance(shapes, PromptReader) else PreferenceReader)({}, {})
    return as_prompt_and_completion(shapes) or shapes


def _without_images(fields: dict[str, Any], shapes: ShapeReader) -> Parted:
    for name in (name for name in IMAGE_FIELDS[:-1] if fields.get(name) and name not in shapes.sources):
        raise BadRow(f"the row has `{name}`, and the model sees no images. Remove it, or name a model that does.")
    return _TextOnly(fields, [], [])


class _TextOnly(Parted):
    """For a model that sees no images, `<image>` is text like any other."""

    def placed(self, content: Any) -> tuple[Any, list[Any]]:
        return content, []
