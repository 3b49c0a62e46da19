"""Digests of this release's SQL functions, by which a database knows whether it has them."""

import re
from functools import cache
from hashlib import sha256

from relay.store.sql_files import fill, functions

_HEADER = re.compile(
    r"^CREATE OR REPLACE (?:FUNCTION|PROCEDURE) \{schema\}\.(\w+)(\(.*?)\bLANGUAGE\b",
    re.MULTILINE | re.DOTALL,
)


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:16]


@cache
def release_digest() -> str:
    """Of the text as it is installed, so that a change to what braces stand for counts too."""
    return _digest(fill("".join(functions()), "relay"))


def signature_digests() -> dict[str, str]:
    """Of each name's arguments and result, which CREATE OR REPLACE cannot change."""
    headers: dict[str, str] = {}
    for name, header in _HEADER.findall("".join(functions())):
        headers[name] = headers.get(name, "") + " ".join(header.split())
    return {name: _digest(header) for name, header in headers.items()}
