"""Connections to any number of origins, kept open between requests."""

import asyncio
import socket
import ssl
from collections.abc import Awaitable, Callable
from functools import cached_property
from ipaddress import IPv4Address, IPv6Address, ip_address

from aiohappyeyeballs import AddrInfoType, start_connection

from relay.destinations.http.connection import Connection, Dropped, Request
from relay.destinations.http.deadlines import Deadlines
from relay.destinations.http.proxy import Proxy
from relay.destinations.http.url import Origin
from relay.destinations.network import TlsOptions, connecting, describe
from relay.errors import Unreachable

AddressCheck = Callable[[IPv4Address | IPv6Address], None]
LookUp = Callable[[str], Awaitable[list[str]]]

FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
NEXT_ADDRESS_AFTER = 0.25
"""How long a silent address has to itself, before the next is dialled beside it."""


class HttpClient:
    """`check_address` sees every address that a name resolves to before any is dialled, and raises to refuse.

    The addresses that it saw are the ones dialled, so a second DNS answer cannot get round it.
    A `proxy` resolves names itself, so with one nothing is checked.
    An idle connection is closed after one to two `idle_seconds`, before a NAT forgets it in silence.
    """

    def __init__(
        self,
        tls: TlsOptions,
        *,
        connect_timeout: float,
        max_idle: int,
        reply_timeout: float | None = None,
        idle_seconds: float = 25.0,
        proxy: Proxy | None = None,
        check_address: AddressCheck | None = None,
        look_up: LookUp | None = None,
    ) -> None:
        self._tls = tls
        self._connect_timeout = connect_timeout
        self._deadlines = None if reply_timeout is None else Deadlines(reply_timeout)
        self._max_idle = max_idle
        self._idle_seconds = idle_seconds
        self._proxy = proxy
        self._check_address = None if proxy else check_address
        self._look_up = look_up or _look_up
        self._idle: dict[Origin, list[Connection]] = {}  # least recently used first, at both levels
        self._idle_count = 0
        self._unwritten: list[tuple[Connection, Request, asyncio.Future[int]]] = []
        self._sweeper: asyncio.TimerHandle | None = None

    def request_line(self, method: str, origin: Origin) -> tuple[str, str]:
        """What a request has before its path, and after it up to its other headers."""
        after = f" HTTP/1.1\r\nhost: {origin.authority}\r\n"
        if self._proxy and origin.scheme == "http":
            return f"{method} {origin}", after + self._proxy.login_line
        return f"{method} ", after

    async def send(self, origin: Origin, request: Request) -> tuple[int, bytes]:
        """Sends a whole request. Returns the status, and the reply's first bytes for `Reply` to parse.

        Raises `Unreachable` or `HttpError`. Cancelling the call closes its connection.
        """
        connection, deadlines = self._take(origin), self._deadlines
        while True:
            kept_alive = connection is not None
            connection = asked = connection or await self._connect(origin)
            if deadlines:
                deadlines.watch(connection, origin)
            reply: asyncio.Future[int] = connection.loop.create_future()
            try:
                if kept_alive:
                    if not self._unwritten:
                        connection.loop.call_soon(self._write_all)
                    self._unwritten.append((connection, request, reply))
                else:  # a server that refuses a new connection may say why at any moment
                    connection.request(request, reply)
                status = await reply
            except Dropped as dropped:
                if kept_alive:  # servers close idle connections, and ours may have crossed with that
                    connection = None
                    continue
                if isinstance(dropped.__cause__, ssl.SSLError):  # TLS 1.3 refuses a client only now
                    raise Unreachable(f"cannot connect to {origin}: {describe(dropped.__cause__)}") from None
                raise
            except BaseException:
                connection.abort()
                raise
            finally:
                if deadlines:
                    deadlines.watched.pop(asked, None)
            if connection.open:
                self._keep(origin, connection)
            return status, connection.received

    def close(self) -> None:
        self._write_all()
        if self._deadlines:
            self._deadlines.close()
        if self._sweeper:
            self._sweeper.cancel()
            self._sweeper = None
        while self._idle:
            self._close_oldest()

    def _write_all(self) -> None:
        """Making a turn's requests first, and then writing them all, takes a tenth less CPU."""
        unwritten, self._unwritten = self._unwritten, []
        for connection, request, reply in unwritten:
            if not reply.cancelled():
                connection.request(request, reply)

    def _take(self, origin: Origin) -> Connection | None:
        while idle := self._idle.get(origin):
            connection = idle.pop()
            self._idle_count -= 1
            if not idle:
                del self._idle[origin]
            if connection.open:
                return connection
        return None

    def _keep(self, origin: Origin, connection: Connection) -> None:
        idle = self._idle[origin] = self._idle.pop(origin, [])
        idle.append(connection)
        self._idle_count += 1
        if self._idle_count > self._max_idle:
            self._close_oldest()
        if self._sweeper is None:
            self._sweeper = asyncio.get_running_loop().call_later(self._idle_seconds, self._sweep)

    def _close_oldest(self) -> None:
        origin, idle = next(iter(self._idle.items()))
        idle.pop(0).abort()
        self._idle_count -= 1
        if not idle:
            del self._idle[origin]

    def _sweep(self) -> None:
        before, self._idle, self._idle_count, self._sweeper = self._idle, {}, 0, None
        for origin, idle in before.items():
            for connection in idle:
                if connection.open and connection.used_lately:
                    connection.used_lately = False
                    self._keep(origin, connection)
                else:
                    connection.abort()

    async def _connect(self, origin: Origin) -> Connection:
        proxy, secure = self._proxy, origin.scheme == "https"
        place = f"{origin} through {proxy.origin}" if proxy else str(origin)
        async with connecting(place, self._connect_timeout):
            addresses = await self._resolve(proxy.origin if proxy else origin)
            link = await start_connection(addresses, happy_eyeballs_delay=NEXT_ADDRESS_AFTER)
            try:
                if proxy and secure:
                    await proxy.tunnel(link, origin)
                _, connection = await asyncio.get_running_loop().create_connection(
                    Connection,
                    sock=link,
                    ssl=self._tls_context if secure else None,
                    server_hostname=origin.host.rstrip(".") if secure else None,
                )
            except BaseException:
                link.close()
                raise
            if not connection.open:
                raise ConnectionError("the server closed the connection at once")
            return connection

    async def _resolve(self, origin: Origin) -> list[AddrInfoType]:
        addresses = [ip_address(text) for text in dict.fromkeys(await self._look_up(origin.host))]
        if self._check_address:
            for address in addresses:
                self._check_address(address)
        return [
            (
                FAMILIES[address.version],
                socket.SOCK_STREAM,
                socket.IPPROTO_TCP,
                "",
                (str(address), origin.port),
            )
            for address in addresses
        ]

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        return self._tls.tls_context()


async def _look_up(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [str(entry[4][0]) for entry in found]
