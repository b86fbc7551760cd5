"""From a recipe's file, or a program's mapping, to one tree in which `${...}` is still to be resolved."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from recipe_engine.bundled import find_recipe
from recipe_engine.config.interpolation import escape
from recipe_engine.config.layers import Override, merge_layers
from recipe_engine.config.moves import followed
from recipe_engine.config.objects import ROWS, from_program
from recipe_engine.config.rows import GivenRows
from recipe_engine.config.saved import read_saved
from recipe_engine.config.signatures import signature_of
from recipe_engine.config.slots import GROUPS, slot_at
from recipe_engine.config.targets import Importer
from recipe_engine.config.tree import Findings, Key, Node
from recipe_engine.config.values import takes_rows
from recipe_engine.errors import OptionError, RecipeError
from recipe_engine.files import can_name_a_file, with_home
from recipe_engine.run_records import is_run, recipe_as_run

Source = str | Path | Mapping[str, Any]
# It stands for the file of a recipe that has none, so such runs go to outputs/python/.
_OF_A_MAPPING = Path("python")


class Typed(NamedTuple):
    """A merged recipe, its own file, and the folders of its files."""

    root: Node
    path: Path
    folders: list[Path]


def python_overrides(overrides: Mapping[str, Any] | None, label: str = "override") -> list[Override]:
    given = (overrides or {}).items()
    return [(key, from_program(value, f"{label} {key}", key.rpartition(".")[2])) for key, value in given]


def read_source(source: Source, overrides: Sequence[Override], findings: Findings) -> Typed:
    if isinstance(source, Mapping):
        dotted = {key: value for key, value in source.items() if "." in str(key)}
        tree = from_program({key: value for key, value in source.items() if key not in dotted}, "the recipe")
        path, overrides = _OF_A_MAPPING, [*python_overrides(dotted, "the recipe's"), *overrides]
    else:
        path, tree = _file_named(source, findings), None
    root, folders = merge_layers(path, overrides, findings, tree)
    _set_rows_aside(root, (), [Path.cwd(), *folders, *_import_paths(root)], folders[0], findings)
    if path.name == "recipe.yaml" and is_run(path.parent):
        _follow_run(root, path.parent.resolve(), overrides)
    return Typed(root, path, folders)


def _file_named(name: str | Path, findings: Findings) -> Path:
    found, own = find_recipe(name), Path(f"{name}.yaml")
    if own.is_file() and not Path(name).is_file() and not found.samefile(own):
        findings.warnings.append(f"{name} is the bundled recipe. For your own copy, write {name}.yaml.")
    return found


def _import_paths(root: Node) -> list[Path]:
    named = root.children["import_paths"].children.values() if "import_paths" in root.children else ()
    texts = (own.value for own in named if isinstance(own.value, str))
    return [with_home(text).resolve() for text in texts if can_name_a_file(text) and "${" not in text]


def _set_rows_aside(node: Node, key: Key, folders: list[Path], own_folder: Path, findings: Findings) -> None:
    """Make one value of each `rows` that is data. Any other option of that name is a part of the recipe as usual."""
    rows = node.children.get(ROWS)
    if rows and (rows.held is not None or isinstance(rows.value, list)):
        name = ".".join((*key, ROWS))
        if _has_data(node, key, folders):
            node.children[ROWS] = replace(rows, value="<rows>", quoted=True, held=None)
            try:
                is_typed = rows.held is None and rows.value
                given = GivenRows.typed(rows, name, own_folder) if is_typed else GivenRows.of(_given(rows), name)
                node.children[ROWS].held = given
            except OptionError as error:
                findings.refuse(rows, f"{name} {error.complaint}")
                node.children[ROWS].broken = True
        elif rows.held is not None:
            node.children[ROWS] = replace(from_program(rows.held, rows.origin), layer=rows.layer)
    for name, child in node.children.items():
        _set_rows_aside(child, (*key, name), folders, own_folder, findings)


def _given(rows: Node) -> Any:
    return [] if rows.held is None else rows.held


def _has_data(node: Node, key: Key, folders: list[Path]) -> bool:
    if (named := node.children.get("_target_")) is None:
        return len(key) == (2 if key and key[0] in GROUPS else 1) and slot_at(".".join(key)) is not None
    with suppress(RecipeError):  # The checker reports it, and the rows should not bury that message.
        target = Importer(folders).resolve(str(named.value)) if named.held is None else named.held
        option = signature_of(target).options.get(ROWS)
        return option is not None and takes_rows(option.annotation)
    return True


def _follow_run(typed: Node, folder: Path, overrides: Sequence[Override]) -> None:
    """Make a run's own recipe resume that run, wherever it has been moved, unless the user has named another folder."""
    named = typed.children.get("output_dir")
    try:
        before = read_saved(recipe_as_run(folder)).get("output_dir")
    except RecipeError:  # It is reported if the run needs it.
        before = named and named.value
    given = {id(node) for _, override in overrides for _, node in override.walk()}
    for key, node in typed.walk():
        if isinstance(node.value, str) and id(node) not in given and key != ("output_dir",):
            node.value = followed(node.value, before, escape(str(folder)))
    if named is None or (id(named) not in given and named.value == before):
        typed.children["output_dir"] = Node(escape(str(folder)), typed.origin, quoted=True)
