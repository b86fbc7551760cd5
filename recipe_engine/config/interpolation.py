"""`${...}` in a recipe, resolved by OmegaConf."""

import re
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from recipe_engine.bundled import bundled_root
from recipe_engine.config.tree import Findings, Key, Node, from_python
from recipe_engine.errors import first_line, suggest

_ESCAPE = r"If this is meant as text, write \${ in place of ${, or keep the text in a file."


def escape(text: str) -> str:
    """Text that interpolation gives back unchanged."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", text)


def interpolate(root: Node, findings: Findings) -> Node:
    OmegaConf.register_resolver("bundled", lambda name: str(bundled_root() / name), replace=True)
    for key, node in root.walk():
        if node.plain == "???" and not node.quoted:
            findings.refuse(node, f"{'.'.join(key)} has no value yet. Give one, as in --{'.'.join(key)} VALUE.")
            node.broken = True
        elif isinstance(node.value, str) and "${" in node.value:
            try:  # One at a time, since one that does not parse would stop all the others.
                OmegaConf.create([node.value])
            except OmegaConfBaseException as error:
                findings.refuse(node, f"{'.'.join(key)}: {_explain(error, root)}")
                node.value, node.broken = "", True
    # OmegaConf sees text alone, so that `1.10` stays `1.10` wherever it is copied.
    return _resolved(root, (), root, OmegaConf.create(root.texts()), findings)


def _resolved(node: Node, key: Key, root: Node, config: DictConfig, findings: Findings) -> Node:
    if not isinstance(node.value, str):
        children = {name: _resolved(item, (*key, name), root, config, findings) for name, item in node.children.items()}
        return node.with_value(children if isinstance(node.value, dict) else list(children.values()))
    if node.broken or "${" not in node.value:
        return node
    try:
        value = _select(config, key)
    except (OmegaConfBaseException, RecursionError) as error:
        findings.refuse(node, f"{'.'.join(key)}: {_explain(error, root)}")
        return replace(node, broken=True)
    if reference := re.fullmatch(r"\$\{([\w.]+)\}", node.value):
        source_key = tuple(reference[1].split("."))
        if source := root.find(source_key):
            return replace(_resolved(source, source_key, root, config, findings), origin=node.origin, layer=node.layer)
    result = from_python(value, node.origin)
    stands_alone = re.fullmatch(r"\$\{.*\}", node.value) and value != ""
    for _, part in result.walk():
        # What an environment variable holds is read as if it had been typed in its place.
        part.quoted, part.layer = not stands_alone, node.layer
    return result


def _select(config: Any, key: Key) -> Any:
    for name in key:
        config = config[int(name) if OmegaConf.is_list(config) else name]
    return OmegaConf.to_container(config, resolve=True) if OmegaConf.is_config(config) else config


def _explain(error: BaseException, root: Node) -> str:
    message = first_line(error)
    if variable := re.search(r"Environment variable '(.+?)' not found", message):
        name = variable[1]
        return f"the environment variable {name} is not set. Set it, or give a default: ${{oc.env:{name},VALUE}}."
    if missing := re.search(r"Interpolation key '(.+?)' not found", message):
        name = missing[1]
        keys = [".".join(key) for key, _ in root.walk()]
        hint = f" For an environment variable, write ${{oc.env:{name}}}." if name.isupper() else suggest(name, keys)
        return f"${{{name}}} refers to no key of the recipe.{hint} {_ESCAPE}"
    return f"${{...}} cannot be resolved: {message}. {_ESCAPE}"
