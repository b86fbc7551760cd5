"""Which values of a recipe must never be written down."""

import os
import re

from recipe_engine.config.tree import Node

_SECRET_KEY = re.compile(
    r"^token$|(hf|hub|api|auth|access|bearer|session)_?token$|(api|access|secret|private)_?key$"
    r"|(^|_)(secret|password|passwd|credentials?|authorization)$",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)", re.IGNORECASE)


def find_secrets(typed: Node, resolved: Node) -> dict[str, str]:
    """Each secret, with the environment variable that it came from or that a saved recipe will ask for."""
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
        elif login := re.match(r"[\w+]+://[^/:@\s]*:([^/@\s]+)@", node.value):
            secrets.setdefault(login[1], variable)
    return secrets
