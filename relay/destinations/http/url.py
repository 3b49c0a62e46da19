"""A URL, split once into where to connect and what to ask for."""

import re
from base64 import b64encode
from dataclasses import dataclass, field
from string import punctuation
from typing import NamedTuple, Self
from urllib.parse import quote, unquote_to_bytes

from relay.destinations.network import split_url

DEFAULT_PORTS = {"http": 80, "https": 443}
EXAMPLE = "https://example.com/hooks"


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @property
    def bracketed_host(self) -> str:
        return f"[{self.host}]" if ":" in self.host else self.host

    @property
    def authority(self) -> str:
        host = self.bracketed_host
        return host if self.port == DEFAULT_PORTS[self.scheme] else f"{host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.authority}"


@dataclass(frozen=True)
class Url:
    """Only `origin` may be shown: a path or a query is often a credential."""

    origin: Origin
    target: str = field(repr=False)
    authorization: str | None = field(repr=False)

    @classmethod
    def parse(cls, text: str | None) -> Self:
        parts = split_url(text, EXAMPLE)
        host = parts.hostname or ""
        if parts.scheme not in DEFAULT_PORTS or not re.fullmatch(r"[\w.:-]+", host, re.ASCII):
            raise ValueError(f"the address must look like {EXAMPLE}")
        origin = Origin(parts.scheme, host, parts.port or DEFAULT_PORTS[parts.scheme])
        target = quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), safe=punctuation)
        authorization = None
        if parts.username or parts.password:
            credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            authorization = f"Basic {b64encode(credentials).decode()}"
        return cls(origin, target, authorization)
