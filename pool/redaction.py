"""Keeps secrets out of, and control characters harmless in, text that people will read."""

import re
from collections.abc import Iterator
from urllib.parse import unquote

MASK = "***"
_SHORTEST_SECRET = 4  # anything shorter is all over ordinary text

_URL = re.compile(r"([a-z][a-z0-9+.-]*):(?://(\S+))?", re.IGNORECASE)
# The bounds keep a search linear in the length of the text. Digits before a slash are a port.
_URL_PASSWORD = re.compile(r'(://[^\s:/"]{0,128}:)(?!\d{1,5}/)[^\s"]{1,256}@')
# The quote that closes a JSON string is not part of a password.
_NAMED_PASSWORD = re.compile(
    r"""(password ?= ?)('(?:\\.|[^'\\]){0,256}'|(?:[^\s&"]|"(?![,}\]]))+)""", re.IGNORECASE
)
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_registered: dict[str, str] = {}
_pattern: re.Pattern[str] | None = None


class Secret(str):
    """Text that is masked in its repr and, once bound from settings, wherever it turns up in a log."""

    __slots__ = ("__weakref__",)

    def __repr__(self) -> str:
        return f"Secret({MASK!r})"


def mask(secret: str) -> str:
    """What may be shown of a secret: where a URL points, and nothing of anything else."""
    url = _URL.fullmatch(secret)
    if url is None:
        return MASK
    scheme, rest = url.groups()
    if rest is None:
        return str(secret) if len(scheme) < 8 else MASK  # such as stdout:
    authority = re.split("[/?#]", rest, maxsplit=1)[0]
    tail = rest[len(authority) :]
    if "@" in tail:  # an unescaped password may have ended the authority early
        return f"{scheme}://{MASK}"
    _, login, address = authority.rpartition("@")
    path, query, _ = tail.partition("?")
    if scheme.lower() in ("http", "https") and len(path) > 1:  # many webhooks carry their token there
        path = f"/{MASK}"
    return f"{scheme}://{login and MASK + login}{address}{path}{query and query + MASK}"


def register_secret(secret: str) -> None:
    """Has `redact` remove this secret from now on, along with the parts of it that errors tend to quote."""
    global _pattern
    found = {part: MASK for part in _parts(secret) if _is_distinctive(part)}
    if len(secret) >= _SHORTEST_SECRET:
        found[str(secret)] = mask(secret)
    for text, masked in found.items():
        if text != masked and text not in _registered:
            _registered[text] = _registered[repr(text)[1:-1]] = masked
            _pattern = None


def redact(text: str) -> str:
    """Removes registered secrets and the passwords of URLs and connection strings."""
    global _pattern
    if _registered:
        pattern = _pattern
        if pattern is None:
            longest_first = sorted(_registered, key=len, reverse=True)
            pattern = _pattern = re.compile("|".join(map(_matcher, longest_first)))
        text = pattern.sub(lambda found: _registered[found[0]], text)
    if "@" in text:
        text = _URL_PASSWORD.sub(rf"\1{MASK}@", text)
    if "=" in text:
        text = _NAMED_PASSWORD.sub(rf"\1{MASK}", text)
    return text


def printable(text: str) -> str:
    """Escapes whatever would move a terminal's cursor, start a line or turn the text around."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def _parts(secret: str) -> Iterator[str]:
    parts = [found[2].strip("'") for found in _NAMED_PASSWORD.finditer(secret)]
    if "://" in secret:
        login, _, address = secret.partition("://")[2].rpartition("@")
        user, _, password = login.partition(":")
        parts.append(password or user)
        if secret.lower().startswith("http"):
            path, _, query = address.partition("/")[2].partition("?")
            values = [pair.rpartition("=")[2] for pair in query.split("&")]
            parts += [part for part in (path, path.rpartition("/")[2], *values) if len(part) >= 16]
    elif secret.lower().startswith(("bearer ", "basic ", "token ")):
        parts.append(secret.partition(" ")[2])
    for part in parts:
        yield part
        yield unquote(part)


def _is_distinctive(part: str) -> bool:
    """A development password such as `postgres` must not blank that word out of every line."""
    return len(part) >= 12 or (len(part) >= 6 and not (part.isalpha() and part.islower()))


def _matcher(secret: str) -> str:
    escaped = re.escape(secret)
    return escaped if len(secret) >= 8 else rf"(?<![^\W_]){escaped}(?![^\W_])"
