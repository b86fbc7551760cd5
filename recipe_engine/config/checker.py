"""Each `_target_` node against its target's signature."""

import inspect
from collections.abc import Sequence
from pathlib import Path

from recipe_engine.config.reader import name_slip
from recipe_engine.config.signatures import REQUIRED, signature_of
from recipe_engine.config.slots import ALWAYS_INJECTED, Slot
from recipe_engine.config.spec import Spec
from recipe_engine.config.targets import Importer
from recipe_engine.config.tree import Findings, Node
from recipe_engine.config.values import ValueReader
from recipe_engine.errors import RecipeError, suggest

_RESERVED = ("_target_", "_partial_")


class Checker:
    def __init__(self, folders: Sequence[Path], findings: Findings) -> None:
        self.folders = folders
        self.findings = findings
        self.importer = Importer(folders)

    def check_slot(self, node: Node, path: str, slot: Slot) -> Spec | None:
        if node.plain is True:
            node = node.with_value({})
        if not isinstance(node.value, dict):
            slip = name_slip(node.value) if isinstance(node.value, str) else None
            cause = f": {slip}" if slip else f". Put `key: value` lines under it, or set one with --{path}.KEY VALUE."
            self.findings.refuse(node, f"{path} must be a mapping of options{cause}")
            return None
        spec = self.check_node(node, path, (*ALWAYS_INJECTED, *slot.injected), slot.target)
        if spec and spec.is_partial:
            self.findings.refuse(node.value["_partial_"], f"{path} is built by the engine. Remove its _partial_.")
        if spec and inspect.isclass(spec.target) and (lacking := lacking_methods(spec.target, slot)):
            self.findings.refuse(node.value.get("_target_", node), f"{path} {lacking}")
            return None
        for name, annotation in slot.ranges.items():
            if spec and type(spec.written.get(name)) in (int, float):
                ValueReader([], self.findings).read(node.value[name], annotation, f"{path}.{name}")
        return spec

    def check_node(self, node: Node, path: str, injected: Sequence[str], default: str | None = None) -> Spec | None:
        spec = self._import(node, path, default)
        if spec is None:
            return None
        values = ValueReader(self.folders, self.findings, lambda child, at: self.check_node(child, at, injected))
        if "_partial_" in node.children:
            spec.is_partial = values.read(node.children["_partial_"], bool, f"{path}._partial_")[1] is True
        given = self._without_leftovers(spec)
        choices = [name for name in spec.signature.options if name not in injected]
        hints = ""
        for name, child in given.items():
            option = spec.signature.options.get(name)
            annotation = option.annotation if option else spec.signature.others
            if annotation is None:
                listing = f"Its options are {', '.join(choices)}." if choices else "It takes no options."
                hint = suggest(name, [*choices, *_RESERVED], listing)
                self.findings.refuse(child, f"{path}.{name} is not an option of {_short(spec)}.{hint}")
                hints += hint
            else:
                spec.written[name], spec.options[name] = values.read(child, annotation, f"{path}.{name}")
        for name in [] if spec.is_partial else choices:
            misspelt = f"mean {name}?" in hints
            if spec.signature.options[name].default is REQUIRED and name not in given and not misspelt:
                self.findings.refuse(node, f"{path}.{name} is missing, and {_short(spec)} needs it.")
        return spec

    def _import(self, node: Node, path: str, default: str | None) -> Spec | None:
        named = node.children.get("_target_", Node(default or "", node.origin))
        if named.broken:
            return None
        if not isinstance(named.plain, str):
            self.findings.refuse(named, f"{path} needs a _target_: a dotted path, or file.py:Name.")
            return None
        try:
            target = self.importer.resolve(named.plain)
        except RecipeError as error:
            self.findings.refuse(named, f"{path}._target_: {error}")
            return None
        return Spec(path, node, named.plain, target, signature_of(target))

    def _without_leftovers(self, spec: Spec) -> dict[str, Node]:
        """The node's options, less those written for an earlier target that this one lacks."""
        given = {name: child for name, child in spec.node.children.items() if name not in _RESERVED}
        named = spec.node.children.get("_target_")
        earlier = [name for name, child in given.items() if named and child.layer < named.layer]
        if not named or not earlier:
            return given
        dropped = [name for name in earlier if name not in spec.signature.options and spec.signature.others is None]
        kept = [name for name in earlier if name not in dropped]
        fates = [f"{fate} {', '.join(names)}" for fate, names in (("dropped", dropped), ("kept", kept)) if names]
        self.findings.warn(named, f"{spec.path} is now {_short(spec)}. Of its earlier options: {'; '.join(fates)}.")
        return {name: child for name, child in given.items() if name not in dropped}


def lacking_methods(component: object, slot: Slot) -> str | None:
    lacking = [name for name in slot.methods if not hasattr(component, name)]
    if not lacking:
        return None
    name = getattr(component, "__name__", type(component).__name__)
    return f"cannot be {name}, which has no {', '.join(lacking)}. See docs/components.md for what this slot needs."


def _short(spec: Spec) -> str:
    return spec.target_name.replace(":", ".").rpartition(".")[2]
