"""An egress proxy: whether a URL goes through one, and the tunnel that TLS needs."""

import asyncio
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network
from typing import Self

from relay.destinations.http.connection import MAX_REPLY_BYTES
from relay.destinations.http.reply import Reply
from relay.destinations.http.url import Origin, Url

EXAMPLE = "http://proxy.example:3128"


@dataclass(frozen=True)
class Proxy:
    origin: Origin
    login_line: str = field(repr=False)

    @classmethod
    def parse(cls, text: str, setting: str = "proxy") -> Self | None:
        """None for "" and "none"."""
        if text.strip().lower() in ("", "none"):
            return None
        with suppress(ValueError):
            url = Url.parse(text if "://" in text else f"http://{text.strip()}")
            if url.origin.scheme == "http" and url.target == "/":
                login = f"proxy-authorization: {url.authorization}\r\n" if url.authorization else ""
                return cls(url.origin, login)
        raise ValueError(f"{setting} must look like {EXAMPLE}, with any password percent-encoded")

    @classmethod
    def chosen(cls, setting: str | None, origin: Origin) -> Self | None:
        """The route's own setting, or else what HTTPS_PROXY, HTTP_PROXY and NO_PROXY say of `origin`."""
        if setting is not None:
            return cls.parse(setting)
        from urllib import request

        proxies = request.getproxies_environment()
        if origin.scheme not in proxies or _in_networks(origin.host, proxies.get("no", "")):
            return None
        if request.proxy_bypass_environment(f"{origin.host}:{origin.port}", proxies):  # type: ignore[attr-defined]
            return None
        return cls.parse(proxies[origin.scheme], f"{origin.scheme.upper()}_PROXY")

    async def tunnel(self, link: socket.socket, origin: Origin) -> None:
        loop, received = asyncio.get_running_loop(), b""
        place = f"{origin.bracketed_host}:{origin.port}"
        await loop.sock_sendall(
            link, f"CONNECT {place} HTTP/1.1\r\nhost: {place}\r\n{self.login_line}\r\n".encode()
        )
        while not (status := Reply(received).status):
            more = await loop.sock_recv(link, 4096)
            if not more or len(received) > MAX_REPLY_BYTES:
                raise ConnectionError("the proxy did not answer in HTTP")
            received += more
        if status >= 300:
            raise ConnectionError(f"the proxy answered {status}")


def _in_networks(host: str, no_proxy: str) -> bool:
    """NO_PROXY often has ranges such as 10.0.0.0/8, which urllib does not read."""
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry.strip(), strict=False):
                return True
    return False
