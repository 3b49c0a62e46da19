"""A message's topic, key and headers, for protocols whose headers are lines of ASCII."""

import re
from collections.abc import Callable, Mapping
from string import punctuation
from urllib.parse import quote

is_name = re.compile(r"[0-9A-Za-z!#$%&'*+.^_`|~-]+").fullmatch
is_value = re.compile(r"(?! )[ -~]*(?<! )").fullmatch
_needs_no_escape = re.compile(r"[!#$&-~]*").fullmatch
_SAFE = punctuation.replace("%", "").replace('"', "")


def escaped(text: str) -> str:
    """Percent-encoding as CloudEvents has it: `%`, `"`, spaces and all but printable ASCII."""
    return text if _needs_no_escape(text) else quote(text, safe=_SAFE)


def folded(name: str) -> str:
    """CGI and WSGI servers make one name of `webhook_id` and `Webhook-Id`."""
    return name.lower().replace("_", "-")


def set_aside(name: str) -> str:
    """The name for a message's header that may not travel under its own."""
    return f"relay-header-{quote(name, safe='')}"


def ascii_headers(headers: Mapping[str, str], is_reserved: Callable[[str], object]) -> dict[str, str]:
    """`is_reserved` is asked about each folded name. Names that start with `relay-` always are."""
    result = {}
    seen = set()
    for name, value in headers.items():
        plain = folded(name)
        if plain in seen or plain.startswith("relay-") or is_reserved(plain) or not is_name(name):
            name = set_aside(name)
        seen.add(plain)
        result[name] = value if is_value(value) else escaped(value)
    return result


def unicode_headers(headers: Mapping[str, str], reserved: tuple[str, ...]) -> dict[str, str]:
    """For protocols that carry any text, where only a name that starts with `relay-` or is reserved moves."""
    return {
        set_aside(name) if name in reserved or name.startswith("relay-") else name: value
        for name, value in headers.items()
    }
