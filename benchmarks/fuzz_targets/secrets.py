"""The search for secrets in text, and in a URL whose password is the input."""

from pathlib import Path
from urllib.parse import quote

from recipe_engine.config.secrets import find_secrets, split_at_secrets, without_secrets
from recipe_engine.config.tree import from_python

WORDS = b":// https:// s3:// :: @ : / ? # & ; = [ ] [::1] %3A%2F%2F %40 password= sig= localhost :80".split()


def seeds() -> list[bytes]:
    return [b"ftp://ann@corp.example:a/b@host/c?sig=d&x=1", b"zip://a::s3://k:p@b and https://h.example:80/a@b#token=c"]


def read(data: bytes, folder: Path) -> None:
    text = data.decode(errors="surrogateescape")
    without_secrets(text, ())
    tree = from_python({"url": text}, "")
    assert "".join(split_at_secrets(text, find_secrets(tree, tree))) == text
    for url in ("https://me:MARK{}MARK@host.example/a", "https://host.example/a?x=1&sig=MARK{}MARK"):
        assert "MARK" not in without_secrets(url.format(quote(data, safe="")), ())
    # Pasted as it is, a password is only told from a host and a second URL while it looks like neither.
    if not any(letter.isspace() or letter == "@" for letter in text) and "://" not in text:
        assert "MARK" not in without_secrets(f"s3://me:MARK{text}MARK@bucket/a", ())
