"""`redis://` and `rediss://`: one entry in a Redis stream for each message."""

import asyncio
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson
from hiredis import pack_command
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import NoPermissionError, ReadOnlyError, RedisError, ResponseError

from relay.destinations.broker import Broker
from relay.destinations.link import Answers, BrokerError, Link, Lost
from relay.destinations.network import TlsOptions, connecting, host_and_port, split_url
from relay.destinations.template import Template, template
from relay.errors import Reject, Unreachable
from relay.message import Message
from relay.options import RouteOptions

EXAMPLE = "redis://user:password@host:6379/0"
DEFAULT_MAX_BYTES = 512 * 1024 * 1024


@dataclass(frozen=True)
class RedisOptions(TlsOptions):
    stream: str = "{topic}"
    max_length: int | None = None

    def __post_init__(self) -> None:
        if self.max_length is not None and self.max_length < 1:
            raise ValueError("max_length must be at least 1")


class RedisStreams(Broker):
    Options = RedisOptions

    def __init__(self, name: str, route: RouteOptions, options: RedisOptions) -> None:
        super().__init__(name, route, options)
        self._stream = template("stream", options.stream)
        self._pool = connection_pool(route.to, options)
        self._place = f"Redis at {host_and_port(split_url(route.to, EXAMPLE))}"

    async def connect(self) -> Link:
        connection = self._pool.make_connection()  # type: ignore[no-untyped-call]
        async with connecting(self._place, self.patience, RedisError):
            try:
                await connection.send_command("PING")
                with suppress(NoPermissionError):  # an answer all the same
                    await connection.read_response()
                max_bytes = await _max_bytes(connection)
            except BaseException:
                await connection.disconnect(nowait=True)
                raise
        return _Pipeline(connection, self._stream, self.options.max_length, max_bytes)


def connection_pool(url: str | None, tls: TlsOptions) -> ConnectionPool:
    """Connects to nothing yet. Raises ValueError."""
    parts = split_url(url, EXAMPLE)
    tls.check_tls(in_use=parts.scheme == "rediss")
    if (database := parts.path.strip("/")) and not database.isdecimal():
        raise ValueError(f"the address may end only in a database's number, as in {EXAMPLE}")
    settings: dict[str, Any] = {"socket_timeout": None, "socket_keepalive": True, "protocol": 2}
    if parts.scheme == "rediss":
        settings |= {
            "ssl_ca_certs": tls.ca_file,
            "ssl_certfile": tls.cert_file,
            "ssl_keyfile": tls.key_file,
            "ssl_cert_reqs": "required" if tls.tls_verify else "none",
            "ssl_check_hostname": tls.tls_verify,
        }
    try:
        pool = ConnectionPool.from_url(parts.geturl(), **settings)
        pool.make_connection()  # type: ignore[no-untyped-call]
    except (TypeError, ValueError, RedisError):
        raise ValueError("the address has a query that redis-py does not accept") from None
    return pool


async def _max_bytes(connection: AbstractConnection) -> int:
    """Redis hangs up on a longer value, without always saying why."""
    await connection.send_command("CONFIG", "GET", "proto-max-bulk-len")
    with suppress(ResponseError, LookupError):  # hosted servers often forbid CONFIG
        return int((await connection.read_response())[1])
    return DEFAULT_MAX_BYTES


class _Pipeline(Link):
    """Batches follow one another on one connection, and Redis replies in the same order."""

    def __init__(
        self, connection: AbstractConnection, stream: Template, max_length: int | None, max_bytes: int
    ) -> None:
        super().__init__()
        self._connection = connection
        self._stream = stream
        self._entry_id = (b"MAXLEN", b"~", max_length, b"*") if max_length else (b"*",)
        self._max_bytes = max_bytes
        self._unanswered: deque[tuple[Answers, int]] = deque()
        self._writing = asyncio.Lock()
        self._reader = asyncio.create_task(self._read())

    async def publish(self, messages: Sequence[Message], answers: Answers) -> None:
        async with self._writing:
            if not self._connection.is_connected:  # redis-py would connect again, out of step with us
                self.lose(Lost("the connection to Redis was lost"))
                return
            commands = []
            for index, message in enumerate(messages):
                try:
                    commands.append(self._command(message))
                except Reject as error:
                    answers.give(index, error)
                else:
                    self._unanswered.append((answers, index))
            try:
                await self._connection.send_packed_command(b"".join(commands), check_health=False)
            except RedisError as error:
                self.lose(Lost(f"the connection to Redis was lost: {error}"))

    async def close(self) -> None:
        self._reader.cancel()
        await self._connection.disconnect()

    def _command(self, message: Message) -> bytes:
        if len(message.body) > self._max_bytes:
            raise Reject(f"its {len(message.body)} bytes are over Redis's limit of {self._max_bytes}")
        command: Any = (
            *(b"XADD", self._stream(message), *self._entry_id),
            *(b"id", message.id_text, b"topic", message.topic, b"key", message.key or b""),
            *(b"payload", message.body),
        )
        if headers := message.headers:
            command += (b"headers", orjson.dumps(headers))
        return bytes(pack_command(command))

    async def _read(self) -> None:
        try:
            while True:
                result = None
                try:
                    await self._connection.read_response()
                except ReadOnlyError:
                    self.lose(Unreachable("the address leads to a read-only Redis replica"))
                    return
                except ResponseError as error:
                    result = BrokerError(f"Redis refused it: {error}")
                answers, index = self._unanswered.popleft()
                answers.give(index, result)
        except Exception as error:
            self.lose(Lost(f"the connection to Redis was lost: {error}"))
