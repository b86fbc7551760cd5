"""Takes the images out of a row, so that what is left is a row of text with a mark where each one was."""

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from recipe_components.data.examples import BadRow, MarkedText
from recipe_components.data.fields import as_text, by_folded_name, check_nesting, folded, is_absent
from recipe_components.data.image_files import Reference
from recipe_components.data.messages import as_list
from recipe_components.data.shapes import Content, Conversation

MARK = "\ue002"
IMAGE_FIELDS = ("images", "image", "image_path", "file_name")
_PLACEHOLDER = "<image>"
_IMAGE_TYPES = ("image", "image_url", "input_image")
# A placeholder, or the number of an image that a content part has named.
_PLACES = re.compile(rf"{_PLACEHOLDER}|{MARK}(\d{{1,9}}){MARK}|{MARK}")


class Parted(NamedTuple):
    """A row of text, the images of its list, and those that its content parts have named."""

    row: Any
    listed: list[Reference]
    named: list[Reference]

    def placed(self, content: Content) -> tuple[Content, list[Reference]]:
        """Return the row with a MARK for each image, and the images in that order. Unplaced images go first."""
        if isinstance(content, Conversation):
            texts = [message["content"] for message in content.messages]
            first = next((index for index, turn in enumerate(content.messages) if turn["role"] == "user"), 0)
        else:
            texts, first = [content.text] if isinstance(content, MarkedText) else [], 0
        places = [list(_PLACES.finditer(text)) for text in texts]
        wanted = sum(found[0] == _PLACEHOLDER for own in places for found in own)
        if wanted != len(self.listed) and (wanted or not texts or self.named):
            raise BadRow(f"the row has {wanted} {_PLACEHOLDER} placeholders, and lists {len(self.listed)} images.")
        images, ahead, marked = list[Reference](), iter(self.listed), []
        for number, (text, own) in enumerate(zip(texts, places, strict=True)):
            leading = list(ahead) if number == first and not wanted else []
            images += [*leading, *(next(ahead) if item[0] == _PLACEHOLDER else self._named(item) for item in own)]
            edits = [(0, 0, MARK * len(leading)), *((*found.span(), MARK) for found in own)]
            marked.append(edited(content if isinstance(content, MarkedText) else MarkedText(text, []), edits))
        if isinstance(content, Conversation):
            turns = [turn | {"content": own.text} for turn, own in zip(content.messages, marked, strict=True)]
            return Conversation(turns, content.tools), images
        return marked[0] if marked else content, images

    def _named(self, found: re.Match[str]) -> Reference:
        if not found[1] or int(found[1]) >= len(self.named):
            raise BadRow(f"the text has {MARK!a}, which is kept for the place of an image. Remove it.")
        return self.named[int(found[1])]


def part(row: Any, fields: Sequence[str], mapped: Collection[str]) -> Parted:
    """The row's list of images is in the first of `fields` that it has. The `mapped` fields keep their names."""
    if not isinstance(row, dict):
        return Parted(row, [], [])
    check_nesting(row)
    own, named = by_folded_name(row), list[Reference]()
    field = next((name for name in map(folded, fields) if not is_absent(own.get(name))), None)
    value = own.pop(field) if field else []
    is_list = isinstance(value, list) or (isinstance(value, str) and value.startswith('["'))
    listed = as_list(value, str(field)) if is_list else [value]
    if isinstance(own.get("texts"), list) and len(own["texts"]) == len(listed):
        # A document as two lists, of which one has a null wherever the other has something.
        pairs = zip(own.pop("texts"), listed, strict=True)
        own["text"] = "".join(_PLACEHOLDER * (image is not None) + as_text(text, "texts") for text, image in pairs)
        listed = [image for image in listed if image is not None]
    if "caption" in own and "text" not in own and "caption" not in mapped:
        own["text"] = as_text(own.pop("caption"), "caption")

    def without_images(item: Any) -> Any:
        if isinstance(item, list):
            return [without_images(member) for member in item]
        if not isinstance(item, dict):
            return item
        if item.get("type") not in _IMAGE_TYPES:
            return {key: without_images(member) for key, member in item.items()}
        if (reference := _reference_in(item)) is None:
            return {"type": "text", "text": _PLACEHOLDER}
        named.append(reference)
        return {"type": "text", "text": f"{MARK}{len(named) - 1}{MARK}"}

    own = {key: without_images(item) for key, item in own.items()}
    if isinstance(own.get("text"), list):
        pieces = (piece.get("text") if isinstance(piece, dict) else piece for piece in own["text"])
        own["text"] = "".join(as_text(piece, "a part of text") for piece in pieces)
    references = [_reference_in(item) for item in listed]
    if None in references:
        raise BadRow(f"{field} has an item that is no path, URL or bytes.")
    # Many sets list the images that their content parts name.
    return Parted(own, [item for item in references if item and references != named], named)


def _reference_in(item: Any) -> Reference | None:
    if isinstance(item, dict):
        found = (_reference_in(item.get(key)) for key in ("bytes", "image", "image_url", "url", "path"))
        return next(filter(None, found), None)
    return item if isinstance(item, str | bytes) and item else None


def edited(marked: MarkedText, edits: Sequence[tuple[int, int, str]]) -> MarkedText:
    """Replace these ranges of the text, which are in order. What was a label still is."""
    pieces, position = [], 0
    for start, stop, text in edits:
        pieces += [marked.text[position:start], text]
        position = stop

    def moved(place: int) -> int:
        return place + sum(len(text) - (stop - start) for start, stop, text in edits if stop <= place)

    spans = [(moved(start), moved(stop)) for start, stop in marked.spans]
    return MarkedText("".join([*pieces, marked.text[position:]]), spans)
