"""Where a customer's URL may lead, and finding that out without waiting on anyone else's DNS."""

import asyncio
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")
# Python takes these for public, in some versions or in all.
_NOT_PUBLIC = [
    ip_network(network)
    for network in (
        "168.63.129.16/32",  # Azure's host agent
        "192.0.0.0/24",  # protocol assignments, among them Oracle's metadata
        "192.88.99.0/24",  # 6to4 relays
        "2001::/23",  # Teredo, which wraps an IPv4 address, and other protocol assignments
        "2002::/16",  # 6to4, which does too
        "3fff::/20",  # documentation
    )
]


def is_allowed(address: Address, allowed: Sequence[Network] = ()) -> bool:
    """Only public unicast addresses are, and those in `allowed`."""
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        address = IPv4Address(address.packed[-4:])
    if any(address in network for network in allowed):
        return True
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    return address.is_global and not address.is_multicast and not any(address in each for each in _NOT_PUBLIC)


class Resolver:
    """A thread for each name being looked up. A few dead name servers would fill the loop's own pool."""

    def __init__(self) -> None:
        self._pending: dict[str, Future[list[str]]] = {}

    async def __call__(self, host: str) -> list[str]:
        with suppress(ValueError):
            return [str(ip_address(host))]
        return await asyncio.wrap_future(self.look_up(host))

    def look_up(self, host: str) -> Future[list[str]]:
        if (found := self._pending.get(host)) is None:
            found = self._pending[host] = Future()
            found.set_running_or_notify_cancel()  # one waiter's timeout must not cancel it for the others
            threading.Thread(target=self._resolve, args=(host, found), name="resolver", daemon=True).start()
        return found

    def _resolve(self, host: str, found: Future[list[str]]) -> None:
        try:
            try:
                entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            finally:
                self._pending.pop(host, None)
            found.set_result([str(entry[4][0]) for entry in entries])
        except Exception as error:
            found.set_exception(error)
