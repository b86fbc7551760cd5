"""Where the URLs in a text hold a password, a token or a signature."""

import re
import string
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote, unquote_plus, urlsplit

SECRET_NAME = re.compile(
    r"^token$|(hf|hub|api|auth|access|bearer|session|refresh|sas|security|private|oauth|bot)_?token$"
    r"|(api|access|account|secret|private|subscription)_?key$"
    r"|(^|_)(secret|password|passwd|passphrase|credentials?|authorization|connection_string|cookies?)s?$"
    r"|^(auth|pwd|pass|id_token)$|(basic|http|proxy)_auth$|(api|access|secret)_(keys|tokens)$|(client|app)secret$",
    re.IGNORECASE,
)
# In a recipe these are often harmless, and in a query they are not.
_SECRET_PARAMETER = re.compile(r"(^|_)(sig|signature|hmac|key|jwt)$|token$", re.IGNORECASE)
# A shorter name with no password is taken for a user's, and a longer one for a token.
SHORTEST_TOKEN = 16
# A text that begins with a URL may have spaces in its password. Anywhere else, a space ends a URL.
_WORD = re.compile(r"^[\w+.-]+://[^\s/:]*:(?!\d+[\s/])[^@\n]*@\S*|\S+")
_SCHEME_LETTERS = f"{string.ascii_letters}{string.digits}+-."


class Found(NamedTuple):
    """A secret's place in a text, and the name of its parameter if it is in a query."""

    start: int
    stop: int
    name: str = ""


def is_secret_name(name: str) -> bool:
    return bool(SECRET_NAME.search(name.replace("-", "_")))


def secrets_in_urls(text: str) -> list[Found]:
    """Find them in order. URLs may stand among other words, or be chained with `::` as fsspec does."""
    found: list[Found] = []
    for word in _WORD.finditer(text) if "://" in text else ():
        # The secrets of one URL end where the next begins.
        starts = [mark.end() for mark in re.finditer("://", word[0])]
        for start, stop in zip(starts, [*starts[1:], len(word[0])], strict=False):
            url = word[0][start:stop]
            url = url if stop == len(word[0]) else url.removesuffix("://").rstrip(_SCHEME_LETTERS).removesuffix("::")
            is_web = word[0][:start].lower().endswith(("http://", "https://"))
            at = word.start() + start
            found += (Found(at + item.start, at + item.stop, item.name) for item in _secrets_after_scheme(url, is_web))
    return found


def _secrets_after_scheme(url: str, is_web: bool) -> Iterator[Found]:
    login = _login_of(url)
    user, colon, password = login.partition(":")
    if password and not (is_web and password == "x-oauth-basic"):
        yield Found(len(user) + len(colon), len(login))
    elif is_web and len(user) >= SHORTEST_TOKEN and "@" not in user:
        yield Found(0, len(user))
    # Not parse_qsl, which tells no places. A database's URL has its parameters after `;`, and a nested one after `&`.
    host_and_path, *pairs = re.split("[?#&;]", url[len(login) :])
    at = len(login) + len(host_and_path) + 1
    for pair in pairs:
        name, _, value = pair.partition("=")
        name = re.sub(r"\W", "_", unquote_plus(name))
        is_secret = is_secret_name(name) or _SECRET_PARAMETER.search(name)
        if value and (is_secret or ("%" in value and secrets_in_urls(unquote_plus(value)))):
            yield Found(at + len(pair) - len(value), at + len(pair), name)
        at += len(pair) + 1


def _login_of(url: str) -> str:
    """Return what stands before the host. People paste passwords as they are, with any `/`, `?` or `#` in them."""
    # urlsplit refuses brackets and some letters in a host. Each becomes one other letter, so that places stay the same.
    parts = urlsplit(
        "//" + "".join(letter if quote(letter, "/?#@:", errors="replace") == letter else "_" for letter in url)
    )
    login, _, host = url[: len(parts.netloc)].rpartition("@")
    is_whole = ":" in login or not login
    if ":" not in parts.netloc or "@" not in url[len(parts.netloc) :] or (is_whole and _is_server(host)):
        return login
    return url.rpartition("@")[0]


def _is_server(host: str) -> bool:
    """Tell whether it is plainly a host with any port, and no name with the start of a password."""
    if host.startswith("["):
        return "]" in host
    name, colon, port = host.partition(":")
    return ("." in name or name == "localhost") and (not colon or (port.isascii() and port.isdigit()))


def without_url_secrets(text: str) -> str:
    pieces, at = [], 0
    for start, stop, _ in secrets_in_urls(text):
        pieces += [text[at:start], "***"]
        at = stop
    return "".join([*pieces, text[at:]])
