"""Which values of a recipe must never be written down."""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from urllib.parse import unquote

from recipe_engine.config.slots import GROUPS
from recipe_engine.config.tree import Key, Node
from recipe_engine.config.urls import SHORTEST_TOKEN, is_secret_name, secrets_in_urls, without_url_secrets

_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)", re.IGNORECASE)
# A shorter secret may stand inside other text by chance.
_DISTINCT = 8


def find_secrets(typed: Node, resolved: Node) -> dict[str, str]:
    """Find each secret, with the environment variable that it came from or that a saved recipe will ask for."""
    secrets: dict[str, str] = {}
    named: dict[str, str] = {}
    for key, node in typed.walk():
        for variable in re.findall(r"\$\{oc\.env:\s*['\"]?(\w+)", node.value) if isinstance(node.value, str) else ():
            if value := os.environ.get(variable):
                named[value] = variable
                if _SECRET_VARIABLE.search(variable) or is_secret_name(key[-1]) or variable.startswith("RECIPE_RUN_"):
                    secrets[value] = variable
    texts = "\n".join(node.value for _, node in resolved.walk() if isinstance(node.value, str))
    for value, variable in _ambient().items():  # A shell may have put one into any value.
        if len(value) >= SHORTEST_TOKEN and not value.startswith("/") and value in texts:
            secrets.setdefault(value, variable)
    taken = set(secrets.values())
    for key, secret in _secrets_under(resolved, (), is_secret=False):
        if secret not in secrets:
            stem = re.sub(r"\W", "_", "_".join(("recipe_run", *filter(None, key))), flags=re.ASCII).upper()
            names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(len(taken) + 1)))
            secrets[secret] = named.get(secret) or next(name for name in names if name not in taken)
            taken.add(secrets[secret])
    return secrets


def _secrets_under(node: Node, key: Key, is_secret: bool) -> Iterator[tuple[Key, str]]:
    if isinstance(node.value, str):
        if node.is_null or isinstance(node.plain, bool) or not node.value:
            return
        if is_secret or _is_flag_or_header(node.value, key):
            yield key, node.value
        yield from (((*key, name), node.value[start:stop]) for start, stop, name in secrets_in_urls(node.value))
        return
    # A component may have any name, and only its own options say which of them are secret.
    is_secret = is_secret and "_target_" not in node.children and not (len(key) == 2 and key[0] in GROUPS)
    before = ""
    for name, child in node.children.items():
        text = child.value if isinstance(child.value, str) else ""
        if isinstance(node.value, dict):
            is_own = is_secret or (is_secret_name(name) and not _is_count(name, child))
        else:
            is_user = (
                name == "0" and len(node.value) == 2 and key[-1].endswith("auth") and 0 < len(text) < SHORTEST_TOKEN
            )
            is_own = (is_secret and not is_user) or _names_secret(before, key)
        yield from _secrets_under(child, (*key, name), is_own)
        before = text


def _is_count(name: str, node: Node) -> bool:
    """Users name data sets and labels too, as in `weights: {auth: 3}`."""
    return name in ("auth", "pass") and isinstance(node.plain, int | float) and abs(node.plain) < 1000


def _names_secret(text: str, key: Key) -> bool:
    """Tell whether an item of a list says that what follows is secret, as `--password` or a header's name does."""
    return (text.startswith("--") or any(part.endswith("headers") for part in key)) and is_secret_name(text.lstrip("-"))


def _is_flag_or_header(text: str, key: Key) -> bool:
    name, *value = re.split("[=:]", text, maxsplit=1)
    return any(value) and _names_secret(name, key)


def _ambient() -> dict[str, str]:
    return {value: name for name, value in os.environ.items() if _SECRET_VARIABLE.search(name) and name.isidentifier()}


def split_at_secrets(text: str, secrets: Collection[str]) -> list[str]:
    """Cut a value of a recipe into pieces, of which every second one is a secret."""
    if text in secrets:
        return ["", text, ""]
    places = [(start, stop) for start, stop, _ in secrets_in_urls(text) if text[start:stop] in secrets]
    for secret in (secret for secret in secrets if len(secret) >= _DISTINCT and secret in text):
        places += (found.span() for found in re.finditer(re.escape(secret), text))
    pieces, at = [], 0
    for start, stop in sorted(places, key=lambda place: (place[0], -place[1])):
        if start >= at:
            pieces += [text[at:start], text[start:stop]]
            at = stop
    return [*pieces, text[at:]]


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    """Hide secrets in text that leaves the machine: the recipe's, the environment's, and those of any URL."""
    known = {*secrets, *(value for value in _ambient() if len(value) >= _DISTINCT)}
    # A library may report a URL's password as it has decoded it.
    for secret in sorted(known | {unquote(secret) for secret in known}, key=len, reverse=True):
        pattern = re.escape(secret)
        text = re.sub(pattern if len(secret) >= _DISTINCT else rf"(?<!\w){pattern}(?!\w)", "***", text)
    return without_url_secrets(text)
