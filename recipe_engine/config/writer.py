"""A checked recipe as YAML that loads to the same recipe from any folder."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from recipe_engine.config.interpolation import escape
from recipe_engine.config.rows import GivenRows
from recipe_engine.config.secrets import split_at_secrets
from recipe_engine.config.slots import GROUPS, known_slots, slot_at
from recipe_engine.config.spec import Recipe, Spec, map_specs
from recipe_engine.config.tree import parse_plain

_ABOUT_OBJECTS = (
    "# Each <python ...> was an object of the program that began this run. To resume, run that program again."
)


def to_yaml(recipe: Recipe, briefly: bool = False) -> str:
    """Write the recipe out. If `briefly`, leave out the slots that would be there as they are anyway."""
    document: dict[str, Any] = {"seed": recipe.seed, "device": recipe.device, "precision": recipe.precision}
    if recipe.output_dir:
        document["output_dir"] = str(recipe.output_dir)
    if recipe.import_paths:
        document["import_paths"] = [str(folder) for folder in recipe.import_paths]
    if recipe.accept_corrected_data:
        document["accept_corrected_data"] = True
    folder = recipe.output_dir or Path()
    nodes = {path: _as_data(spec, folder) for path, spec in recipe.all_specs.items() if path not in recipe.turned_off}
    if briefly:
        usual = {
            path: {"_target_": slot.target}
            for path, slot in known_slots().items()
            if slot.presence in ("default", "always")
        }
        nodes = {path: node for path, node in nodes.items() if node != usual.get(path)}
    nulls = [path for path in sorted(recipe.turned_off) if (slot := slot_at(path)) and slot.presence == "default"]
    for path, node in (nodes | dict.fromkeys(nulls)).items():
        group, _, name = path.partition(".")
        if group in GROUPS and GROUPS[group].inner_slots and "." in name:
            member, inner = name.split(".")
            document[group][member][inner] = node
        elif group in GROUPS:
            document.setdefault(group, {})[name] = node
        else:
            document[path] = node
    text = yaml.dump(_protected(document, recipe.secrets), Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    return f"{_ABOUT_OBJECTS}\n{text}" if recipe.objects else text


def _as_data(spec: Spec, folder: Path) -> dict[str, Any]:
    marks = {"_partial_": True} if spec.is_partial else {}
    files = {name: str(own.place_in(folder)) for name, own in spec.written.items() if isinstance(own, GivenRows)}
    return {"_target_": spec.target_name, **marks, **map_specs(spec.written, partial(_as_data, folder=folder)), **files}


def _protected(value: Any, secrets: Mapping[str, str]) -> Any:
    """Return the value with its `${` escaped and its secrets replaced by environment variables."""
    if isinstance(value, dict):
        return {name: _protected(item, secrets) for name, item in value.items()}
    if isinstance(value, list):
        return [_protected(item, secrets) for item in value]
    if type(value) in (int, float):
        typed = next((secret for secret in secrets if repr(parse_plain(secret)) == repr(value)), None)
        return f"${{oc.env:{secrets[typed]}}}" if typed else value
    if not isinstance(value, str):
        return value
    *pieces, last = split_at_secrets(value, secrets)
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    text = "".join(f"{escape(before, True)}${{oc.env:{secrets[secret]}}}" for before, secret in pairs) + escape(last)
    # Or a password such as 007 would come back as a number.
    return f"${{text:{text}}}" if value in secrets and parse_plain(value) != value else text


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        needs_quotes = parse_plain(text) != text or text == "???"
        # PyYAML writes these line breaks as they are unless it is made to escape them, and reads them back as spaces.
        style = '"' if set(text) & set("\x85\u2028\u2029") else "'" if needs_quotes else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=style)


_Dumper.add_representer(str, _Dumper.represent_text)
