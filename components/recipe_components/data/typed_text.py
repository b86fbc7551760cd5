"""Makes a row of a text that someone types, so that it is read as the rows of the data were."""

from string import Formatter

from recipe_components.data.fields import folded, placeholders
from recipe_components.data.shapes import Conversation, ShapeReader


def as_prompt_and_completion(shapes: ShapeReader) -> ShapeReader | None:
    """Where a `format` makes plain text of several fields, take the last as what the model is to write."""
    parts = list(Formatter().parse(shapes.formats.get("text", "")))
    places = [number for number, part in enumerate(parts) if part[1]]
    if len(places) < 2:
        return None
    texts = [text.replace("{", "{{").replace("}", "}}") + (f"{{{name}}}" if name else "") for text, name, *_ in parts]
    prompt = "".join(texts[: places[-1] + 1]).rpartition("{")[0]
    return ShapeReader({}, {"prompt": prompt, "completion": f"{{{parts[places[-1]][1]}}}"})


class TypedText:
    """The text goes where a data set's `format` takes its request from.

    Attributes:
        unfilled: The fields that the `format` also needs. What is made from them is left out.
    """

    def __init__(self, shapes: ShapeReader, shape_name: str, is_plain: bool) -> None:
        shape = max(shapes.shapes, key=lambda own: (own.name == shape_name, len(shapes.made & {*own.required})))
        asked = "prompt" if is_plain else "question"
        names = {"system": "system", "context": "context", "input": "input"}
        names |= {shape.required[0]: asked} if len(shape.required) > 1 else {}
        formats = {names[name]: template for name, template in shapes.formats.items() if name in names}
        needs = {name: {folded(path) for path in placeholders(template)} for name, template in formats.items()}
        # An instruction that is the same in every row leaves the text to the row's input.
        wanted = needs.get(asked, {asked}) or needs.get("input") or needs.get("context") or {"input"}
        self.field = next(iter(wanted)) if len(wanted) == 1 and (needs.get(asked) or not is_plain) else asked
        known = {self.field} if wanted == {self.field} and asked in formats else set()
        self.unfilled = sorted(set().union(*needs.values()) - known)
        formats = {name: template for name, template in formats.items() if needs[name] <= known}
        self.reader, self.is_plain = ShapeReader({}, {} if is_plain and not known else formats), is_plain
        parts = list(Formatter().parse(formats.get(asked, "")))
        places = [number for number, part in enumerate(parts) if part[1]]
        around = (parts[: places[0] + 1], parts[places[0] + 1 :]) if len(places) == 1 else ([], [])
        self.before, self.after = ("".join(part[0] for part in side) for side in around)

    def read(self, text: str) -> Conversation | str:
        if text.startswith(self.before) and text.endswith(self.after):  # It was typed with the format's own words.
            text = text.removeprefix(self.before).removesuffix(self.after)
        return self.reader.read_prompt({self.field: text}, self.is_plain)
