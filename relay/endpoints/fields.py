"""Checks what an application or a customer says of an endpoint."""

import json
import re
from collections.abc import Mapping, Sequence
from ipaddress import ip_address, ip_network

from pool import Secret
from relay.admin.session import Row
from relay.destinations.http import Url
from relay.destinations.webhook.requests import check_headers, signing_key
from relay.endpoints.addresses import Resolver, is_allowed
from relay.endpoints.patterns import overlap
from relay.endpoints.sealing import new_secret
from relay.errors import RelayError
from relay.options import per_second

LOOK_UP_SECONDS = 3.0
MOST_HEADERS = 20
MOST_HEADER_BYTES = 8192
MOST_PATTERNS = 100
MOST_PATTERN_BYTES = 8192

_resolver = Resolver()


def several(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def keys_in(given: str | Sequence[str]) -> list[str]:
    """Text is read as hosts read their variable, which has several keys during a change of key."""
    if not isinstance(given, str):
        return list(given)
    if given.lstrip().startswith("["):
        return list(json.loads(given))
    return [key for key in re.split("[,\r\n]", given) if key.strip()]


def checked_url(text: str, route: Row) -> str:
    """A name that does not resolve yet is accepted. Each connection is checked again in any case."""
    try:
        host = Url.parse(text).origin.host
    except ValueError:
        raise RelayError("An endpoint's URL must look like https://example.com/hooks") from None
    if (networks := route["allow_networks"]) is None:  # its proxy does the refusing
        return text.strip()
    try:
        addresses = _resolver.look_up(host).result(LOOK_UP_SECONDS)
    except OSError:
        addresses = []
    if not all(is_allowed(ip_address(address), list(map(ip_network, networks))) for address in addresses):
        raise RelayError("That URL's address is not public, and is not in the route's allow_networks.")
    return text.strip()


def checked_topics(topics: str | Sequence[str], route: Row) -> list[str]:
    patterns = several(topics)
    if len(patterns) > MOST_PATTERNS or sum(map(len, patterns)) > MOST_PATTERN_BYTES:
        return patterns  # the table refuses them
    for pattern in filter(None, patterns):
        if not any(overlap(pattern, offered) for offered in route["topics"]):
            raise RelayError(
                f"No message can match the topic {pattern[:80]!r}. On offer: {', '.join(route['topics'])}"
            )
    return patterns


def checked_headers(given: Mapping[str, str | None], stored: Mapping[str, str]) -> dict[str, str]:
    """A value of None keeps the stored one."""
    headers = {}
    for name, value in given.items():
        if (value := stored.get(name.lower()) if value is None else value) is None:
            raise RelayError(f"The header {name[:80]!r} needs a value.")
        headers[name.lower()] = value.strip()
    if len(headers) > MOST_HEADERS or sum(map(len, [*headers, *headers.values()])) > MOST_HEADER_BYTES:
        raise RelayError(
            f"An endpoint has at most {MOST_HEADERS} headers, of {MOST_HEADER_BYTES} bytes in all."
        )
    try:
        check_headers(headers)
    except ValueError as error:
        raise RelayError(f"The endpoint's {error}.") from None
    return headers


def checked_rate(rate: str | float) -> float | None:
    """Requests a second. None for 0 or "", which mean no limit."""
    try:
        return None if str(rate).strip() in ("", "0", "0.0") else per_second(str(rate))
    except ValueError as error:
        raise RelayError(f"The {error}.") from None


def checked_secret(secret: str | None) -> Secret:
    if secret is None:
        return new_secret()
    try:
        signing_key(secret)
    except ValueError as error:
        raise RelayError(f"The {error}") from None
    return Secret(secret.strip())
