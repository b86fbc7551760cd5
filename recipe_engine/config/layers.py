"""One tree from a recipe, the recipes that it inherits from, and its overrides."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from recipe_engine.bundled import find_recipe
from recipe_engine.config.limits import MOST_FILES, check_depth
from recipe_engine.config.reader import read_file
from recipe_engine.config.slots import GROUPS
from recipe_engine.config.tree import NULLS, Findings, Key, Node
from recipe_engine.errors import RecipeError

Override = tuple[str, Node]


def merge_layers(
    path: Path, overrides: Sequence[Override], findings: Findings, given: Node | None = None
) -> tuple[Node, list[Path]]:
    """The merged tree, and the folders of its files, the recipe's own first. `given` stands for the file's contents."""
    files = list(_with_bases(path, findings, (), itertools.count(1), given))
    root = Node({}, given.origin if given else str(path))
    for layer, (_, tree) in enumerate(files):
        _merge(root, _at_layer(tree, layer), ())
    for dotted, node in overrides:
        _override(root, tuple(dotted.split(".")), _at_layer(node, len(files)), findings)
    return root, [file.parent.resolve() for file, _ in reversed(files)]


def _with_bases(
    path: Path, findings: Findings, heirs: tuple[Path, ...], numbers: Iterator[int], given: Node | None = None
) -> Iterator[tuple[Path, Node]]:
    if next(numbers) > MOST_FILES:
        raise RecipeError(f"{heirs[0]}: _base_ leads to more than {MOST_FILES} files, the limit. Name each once.")
    tree = given or read_file(path, findings)
    lineage = (*heirs, path.resolve())
    named = tree.children.pop("_base_", Node([], tree.origin))
    for base in named.value if isinstance(named.value, list) else [named]:
        if not isinstance(base.plain, str):
            raise RecipeError(f"{base.origin}: _base_ takes the path of a recipe, or a list of paths.")
        try:
            found = find_recipe(base.plain, path.parent)
        except RecipeError as error:
            raise RecipeError(f"{base.origin}: _base_ {error}") from error
        if found.resolve() in lineage:
            raise RecipeError(f"{base.origin}: _base_ leads back to {found}. A recipe cannot inherit from itself.")
        yield from _with_bases(found, findings, lineage, numbers)
    yield path, tree


def _at_layer(tree: Node, layer: int) -> Node:
    for _, node in tree.walk():
        node.layer = layer
    return tree


def _is_slot(key: Key) -> bool:
    """A slot remembers its null, because some are on unless turned off."""
    return len(key) == 1 or (len(key) == 2 and key[0] in GROUPS)


def _removes(node: Node) -> bool:
    return node.is_null and node.value in NULLS


def _merge(into: Node, later: Node, key: Key) -> None:
    for name, child in later.children.items():
        _set(into, (*key, name), child)


def _set(parent: Node, key: Key, new: Node) -> None:
    name = key[-1]
    old = parent.children.get(name)
    if isinstance(parent.value, list):
        parent.value[int(name) : int(name) + 1] = [] if _removes(new) else [new]
    elif old and isinstance(old.value, dict) and isinstance(new.value, dict) and not new.broken:
        _merge(old, new, key)
    elif old and isinstance(old.value, dict) and _is_slot(key) and new.plain is True:
        pass  # Turning on what is already on keeps its options.
    elif old and _removes(new) and not _is_slot(key):
        del parent.children[name]
    elif not (old and name == "_target_" and old.value == new.value and old.held is new.held):
        parent.children[name] = new


def _override(root: Node, key: Key, new: Node, findings: Findings) -> None:
    check_depth(len(key), new.origin[:100])
    if not all(key):
        findings.refuse(new, "a key is names joined by single dots, such as optimizer.lr.")
        return
    if _removes(new) and not _is_slot(key) and root.find(key) is None:
        return
    parent = root
    for depth, name in enumerate(key):
        if isinstance(parent.value, list) and name not in parent.children:
            findings.refuse(new, f"{'.'.join(key[:depth])} is a list of {len(parent.value)}, with no item {name}.")
            return
        if depth == len(key) - 1:
            _set(parent, key, new)
            return
        child = parent.children.get(name)
        if child is None or child.is_null or isinstance(child.plain, bool):
            child = Node({}, new.origin, layer=new.layer)
            _set(parent, key[: depth + 1], child)
        elif isinstance(child.value, str):
            dotted = ".".join(key[: depth + 1])
            findings.refuse(new, f"{dotted} is `{child.value}` ({child.origin}), which has no keys. Set it as a whole.")
            return
        parent = child
