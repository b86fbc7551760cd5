"""Which values of a recipe must never be written down."""

import os
import re
from collections.abc import Iterable

from recipe_engine.config.tree import Node

_SECRET_KEY = re.compile(
    r"^token$|(hf|hub|api|auth|access|bearer|session|refresh|sas)_?token$|(api|access|account|secret|private)_?key$"
    r"|(^|_)(secret|password|passwd|passphrase|credentials?|authorization|connection_string)$",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)", re.IGNORECASE)
# A password, or a token that stands alone before a web server's name.
_LOGIN = re.compile(r"(://[^/:@\s]*:|https?://(?=[^/:@\s]{16,}@))([^/\s]+)@")


def find_secrets(typed: Node, resolved: Node) -> dict[str, str]:
    """Find each secret, with the environment variable that it came from or that a saved recipe will ask for."""
    secrets: dict[str, str] = {}
    for key, node in typed.walk():
        for variable in re.findall(r"\$\{oc\.env:\s*(\w+)", node.value) if isinstance(node.value, str) else ():
            if (_SECRET_VARIABLE.search(variable) or _SECRET_KEY.search(key[-1])) and os.environ.get(variable):
                secrets[os.environ[variable]] = variable
    for key, node in resolved.walk():
        if not isinstance(node.value, str) or node.is_null or isinstance(node.plain, bool) or not node.value:
            continue
        variable = re.sub(r"\W", "_", "_".join(("recipe_run", *key))).upper()
        if _SECRET_KEY.search(key[-1].replace("-", "_")):
            secrets.setdefault(node.value, variable)
        elif login := _LOGIN.search(node.value):
            secrets.setdefault(login[2], variable)
    return secrets


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    """Hide secrets in text that leaves the machine: the recipe's, the environment's, and the password of any URL."""
    ambient = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name) and len(value) >= 8)
    for secret in sorted({*secrets, *ambient}, key=len, reverse=True):
        pattern = re.escape(secret)
        # A short one may stand inside a word by chance.
        text = re.sub(pattern if len(secret) >= 8 else rf"(?<!\w){pattern}(?!\w)", "***", text)
    return _LOGIN.sub(r"\1***@", text)
