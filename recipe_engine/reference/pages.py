"""The catalogue for people: on a terminal, and as docs/reference.md."""

import re
import shutil
import textwrap
from collections.abc import Iterator, Sequence

from recipe_engine.bundled import bundled_recipes
from recipe_engine.config.slots import GROUPS, SCALARS, known_slots
from recipe_engine.reference.catalogue import Component, Described, components, find_component, settings
from recipe_engine.reference.kinds import default_in_words, in_words, kinds_of

_PRESENCE = {
    "required": "every recipe needs one",
    "optional": "off unless named",
    "default": "on unless null",
    "always": "always on",
}
_OPENING = """\
# Reference

Every key of a recipe, and every bundled component with its options. `make reference` writes this page from the
components' signatures and docstrings. The same is at hand on the command line, for a component of your own too:

```sh
recipe-run list
recipe-run list swap
recipe-run list Muon
recipe-run list examples/own_components/counting.py:StopWhenGood
```

## In an editor

[`recipe.schema.json`](recipe.schema.json) has an editor with yaml-language-server complete keys and options, show their
descriptions and mark misspellings. `recipe-run new` puts it beside the copy and names it there. For any other recipe,
or after an upgrade, write it with `recipe-run list --schema > recipe.schema.json`, and start the recipe with:

```yaml
# yaml-language-server: $schema=recipe.schema.json
```

An editor does not follow `_base_`. If a base names a component of your own, repeat its `_target_`
where you change its options.
"""


def overview() -> Iterator[str]:
    yield "Recipes (run one with `recipe-run NAME`, or copy it with `recipe-run new NAME`)"
    recipes = bundled_recipes()
    width = max(map(len, recipes)) + 2
    for name, path in recipes.items():
        headline = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        yield f"  {name:<{width}}{headline}"
    yield "\nComponents (each key of a recipe with its default _target_, and under it the others that fit)"
    yield from _rows(components())
    yield f"\nSettings\n  {', '.join(SCALARS)}"
    yield "\n`recipe-run list NAME` shows the options of a key or a component, such as swap or Muon."


def _rows(known: Sequence[Component]) -> Iterator[str]:
    keys, targets = (max(len(str(getattr(own, part))) for own in known) + 2 for part in ("key", "target_name"))
    for own in known:
        key = "" if own.key in known_slots() and not own.is_default else own.key
        purpose = known_slots()[str(own.key)].purpose if own.is_default else own.paragraphs[0]
        yield f"  {key:<{keys}}{own.target_name:<{targets}}{textwrap.shorten(purpose, 60, placeholder=' ...')}"


def details(name: str) -> Iterator[str]:
    if name in SCALARS:
        yield from _options_as_text([setting for setting in settings() if setting.name == name])
        return
    if name in GROUPS and GROUPS[name].inner_slots:
        yield _wrapped(f"{name}.<name> {_inner_group(name)}".replace("`", ""), "")
        return
    if name in GROUPS:
        yield from _rows([own for own in components() if str(own.key).startswith(f"{name}.")])
        return
    if name in bundled_recipes():
        yield bundled_recipes()[name].read_text(encoding="utf-8").rstrip()
        return
    component = find_component(name)
    yield component.target_name
    for paragraph in filter(None, (*component.paragraphs, _place(component))):
        yield f"\n{_wrapped(paragraph, '')}"
    yield "\nOptions" if component.options else "\nIt takes no options."
    yield from _options_as_text(component.options)


def _options_as_text(options: Sequence[Described]) -> Iterator[str]:
    for name, annotation, default, description in options:
        shown = default_in_words(default)
        note = f" ({'default: ' * shown.startswith('`')}{shown})" if shown else ""
        yield f"  {name}: {in_words(kinds_of(annotation))}{note}".replace("`", "")
        if description:
            yield _wrapped(description, " " * 6)


def _wrapped(text: str, indent: str) -> str:
    width = min(max(shutil.get_terminal_size((120, 0)).columns, 40), 120)
    return textwrap.fill(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


def _place(component: Component) -> str:
    if component.is_default:
        return f"The default of `{component.key}`: {_PRESENCE[known_slots()[str(component.key)].presence]}."
    return f"Name it as the `_target_` of `{component.key}`." if component.key else ""


def markdown() -> Iterator[str]:
    known = components()
    yield _OPENING
    yield "## Settings\n"
    yield from _table(settings())
    yield "\n## Keys\n\n| Key | For | It is | Components, the default first |\n|---|---|---|---|"
    for key in dict.fromkeys(str(own.key) for own in known):
        links = (f"[{own.name}](#{own.name.lower()})" if own.is_ours else f"`{own.target_name}`" for own in known)
        fitting = ", ".join(link for link, own in zip(links, known, strict=True) if own.key == key)
        fitting = "those of `dataset`" if key == "validation_dataset" else fitting
        slot = known_slots().get(key)
        yield _row(f"`{key}`", slot.purpose if slot else "", _PRESENCE[slot.presence if slot else "optional"], fitting)
    for key in (key for key, group in GROUPS.items() if group.inner_slots):
        yield _row(f"`{key}.<name>`", _inner_group(key), _PRESENCE["optional"], "those of `model`")
    yield "\n## Components"
    for own in (own for own in known if own.is_ours and own.key != "validation_dataset"):  # As those of `dataset`.
        yield f"\n### {own.name}\n\n`{own.target_name}`. {_place(own)}"
        yield from (f"\n{_escaped(paragraph)}" for paragraph in own.paragraphs)
        if own.options:
            yield ""
            yield from _table(own.options)


def _inner_group(key: str) -> str:
    slots = ", ".join(f"`{slot}`" for slot in GROUPS[key].inner_slots)
    return f"{GROUPS[key].other.purpose}, with the options of `model` and with its own {slots}"


def _table(options: Sequence[Described]) -> Iterator[str]:
    yield "| Option | Type | Default | Meaning |\n|---|---|---|---|"
    for name, annotation, default, description in options:
        yield _row(f"`{name}`", in_words(kinds_of(annotation)), default_in_words(default), description)


def _row(*cells: str) -> str:
    return "| " + " | ".join(_escaped(cell).replace("|", r"\|") for cell in cells) + " |"


def _escaped(text: str) -> str:
    """Outside code, `<name>` would be taken for a tag."""
    return re.sub(r"(`[^`]*`)|<(?=\w)", lambda found: found[1] or r"\<", text)
