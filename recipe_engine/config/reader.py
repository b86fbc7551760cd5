"""YAML text to a tree, with the real cause named for the slips that YAML misreads or reports obscurely."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from recipe_engine.config.limits import MOST_BYTES, Size, check_depth
from recipe_engine.config.tree import Findings, Node
from recipe_engine.errors import RecipeError

_QUOTE = "Put the value in quotes"
_SLIPS = [
    (r"^\s*\xa0|:\xa0", "this line has a no-break space, as text pasted from a web page does. Retype its spaces."),
    (r"^ *\t", "this line is indented with a tab. Use spaces."),
    (r"^\s*[A-Za-z_][\w.]*:[^\s/\\]", "a space is missing after the colon. Write `key: value`."),
    (r"(^|[:,\[-]\s*)\*", f"YAML reads a leading * as a reference to an anchor. {_QUOTE}."),
    (r"[\[{].*\$\{", f"inside [] or {{}}, ${{...}} confuses YAML. {_QUOTE}."),
    (r"(^|:\s+)\{[{%]|(^|:\s+)\{\w+\}", f"YAML reads a leading {{ as the start of a mapping. {_QUOTE}."),
    (r'".*\\', "inside double quotes a backslash starts an escape. Use single quotes."),
    (r":\s+[^\s'\"{\[#][^#]*:(\s|$)", f"YAML reads the second colon as the start of a mapping. {_QUOTE}."),
]


def name_slip(line: str) -> str | None:
    return next((cause for pattern, cause in _SLIPS if re.search(pattern, line[:1000])), None)


def text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise RecipeError(f"{path} is larger than {MOST_BYTES // 2**20} MiB, the limit for a recipe. Is it data?")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise RecipeError(f"{path}: cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RecipeError(f"{path}:{line}: this is not UTF-8 text. Save the recipe as UTF-8.") from error


def read_file(path: Path, findings: Findings) -> Node:
    text = text_of(path)
    root = _Reader(text, lambda line: f"{path}:{line + 1}", findings).read()
    if not isinstance(root.value, dict):
        cause = name_slip(text) or "a recipe is a mapping of `key: value` lines. `recipe-run new llama_sft` makes one."
        raise RecipeError(f"{root.origin}: {cause}")
    return root


def read_value(text: str, origin: str, findings: Findings) -> Node:
    """Read one value from the command line."""
    if not text.strip():
        return Node(text, origin, quoted=True)
    try:
        node = _Reader(text, lambda line: origin, findings).read()
    except RecipeError as error:
        findings.errors += error.problems
        return Node(text, origin, broken=True)
    # A shell has comments of its own, so a # that arrives here was meant as text.
    if isinstance(node.value, str) and not node.quoted and re.search(r"(^|\s)#", text):
        findings.refuse(node, f"YAML reads # as the start of a comment. {_QUOTE} inside the shell's: \"'{text}'\".")
        node.broken = True
    return node


class _Composer(yaml.SafeLoader):
    """Refuses a text as soon as it passes a limit, without reading the rest."""

    def __init__(self, text: str, origin: Callable[[int], str]) -> None:
        super().__init__(text)
        self.origin, self.size, self.depth = origin, Size(), 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        if index is not None or not isinstance(parent, yaml.MappingNode):  # Otherwise it is a key.
            self.size.add("", self.depth, self.origin(self.peek_event().start_mark.line))
        check_depth(self.depth, self.origin(self.line))
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Reader:
    def __init__(self, text: str, origin: Callable[[int], str], findings: Findings) -> None:
        self.text = text
        self.lines = [*text.splitlines(), ""]
        self.origin = origin
        self.findings = findings
        self.size = Size()

    def read(self) -> Node:
        try:
            root = _Composer(self.text, self.origin).get_single_node()
            return self.convert(root, root.start_mark.line, 0) if root else Node("", self.origin(0))
        except yaml.MarkedYAMLError as error:
            raise RecipeError(self.explain(error)) from error
        except yaml.reader.ReaderError as error:
            origin = self.origin(self.text.count("\n", 0, error.position))
            raise RecipeError(f"{origin}: there is a control character here. Delete it.") from error

    def explain(self, error: yaml.MarkedYAMLError) -> str:
        last = len(self.lines) - 1
        line = min(error.problem_mark.line if error.problem_mark else 0, last)
        opened = min(error.context_mark.line, last) if error.context_mark else line
        # YAML often notices a slip only on the line after it.
        for suspect in (line, max(line - 1, 0), opened):
            if cause := name_slip(self.lines[suspect]):
                return f"{self.origin(suspect)}: {cause}"
        context = f" ({error.context} from line {opened + 1})" if error.context and opened != line else ""
        return f"{self.origin(line)}: this is not valid YAML: {error.problem}{context}. Check indentation and quotes."

    def convert(self, source: yaml.Node, line: int, depth: int) -> Node:
        node = Node("", self.origin(line))
        # Counted again, since each alias now becomes a copy.
        self.size.add(source.value if isinstance(source, yaml.ScalarNode) else "", depth, node.origin)
        if isinstance(source, yaml.MappingNode):
            self.fill_mapping(node, source, depth)
        elif isinstance(source, yaml.SequenceNode):
            node.value = [self.convert(item, item.start_mark.line, depth + 1) for item in source.value]
        elif isinstance(source, yaml.ScalarNode):
            node.value = source.value
            node.quoted = bool(source.style) or self.text.startswith("!!str", source.start_mark.index)
            end = source.end_mark
            comment = "" if source.value or node.quoted else self.lines[end.line][end.column :].strip()
            if comment.startswith("#"):
                self.refuse(node, f"YAML reads `{comment}` as a comment, which leaves no value. {_QUOTE}.")
        if not re.fullmatch(r"tag:yaml\.org,2002:\w+", source.tag):
            self.refuse(node, f"YAML reads {source.tag} as a tag. {_QUOTE}, or name code with _target_.")
        return node

    def fill_mapping(self, node: Node, source: yaml.MappingNode, depth: int) -> None:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in source.value:
            child = self.convert(value, key.start_mark.line, depth + 1)
            if not isinstance(key, yaml.ScalarNode) or (source.flow_style and child.value == "" and not child.quoted):
                typed = self.text[source.start_mark.index : source.end_mark.index]
                self.refuse(node, f"YAML reads {typed} as a mapping. {_QUOTE} if it is text, or write `key: value`.")
            elif key.value == "<<" and not key.style:
                for anchor in child.value if isinstance(child.value, list) else [child]:
                    if not (isinstance(anchor.value, dict) or anchor.is_null):
                        self.refuse(node, "<< takes the keys of a mapping, as in `<<: *name`. For a file, use _base_.")
                    merged = anchor.children | merged
            elif "\xa0" in key.value:
                self.refuse(child, _SLIPS[0][1])
            elif key.value in own:
                self.refuse(child, f"{key.value} is already set at {own[key.value].origin}. Keep one of the two.")
            else:
                own[key.value] = child
        node.value = merged | own

    def refuse(self, node: Node, message: str) -> None:
        self.findings.refuse(node, message)
        node.broken = True
