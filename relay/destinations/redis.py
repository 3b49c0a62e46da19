"""`redis://` and `rediss://`: one entry in a Redis stream for each message."""

import asyncio
import re
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

import orjson
from hiredis import pack_command
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import (
    ClusterError,
    MovedError,
    NoPermissionError,
    OutOfMemoryError,
    ReadOnlyError,
    RedisError,
    ResponseError,
)

from relay.destinations.addresses import query_of
from relay.destinations.broker import Broker
from relay.destinations.link import Answers, BrokerError, Link, Lost
from relay.destinations.network import TlsOptions, connecting, host_and_port, split_url
from relay.destinations.template import Template, template
from relay.errors import Reject, Unreachable
from relay.message import Message

EXAMPLE = "redis://user:password@host:6379/0"
DEFAULT_MAX_BYTES = 512 * 1024 * 1024
QUERY = (
    *("db", "username", "password", "client_name", "protocol", "health_check_interval", "retry_on_timeout"),
    *("socket_timeout", "socket_connect_timeout", "socket_keepalive"),
)
TLS_QUERY = ("ssl_cert_reqs", "ssl_check_hostname", "ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
# A failed save, too few replicas, a script that does not end, a replica that has lost its primary.
_is_servers_fault = re.compile("MISCONF|NOREPLICAS|BUSY |MASTERDOWN").match


@dataclass(frozen=True)
class RedisOptions(TlsOptions):
    stream: str = "{topic}"
    max_length: int | None = None

    def __post_init__(self) -> None:
        if self.max_length is not None and self.max_length < 1:
            raise ValueError("max_length must be at least 1")


class RedisStreams(Broker):
    Options = RedisOptions

    def configure(self, address: str, options: RedisOptions) -> None:
        self._stream = template("stream", options.stream)
        self._pool = connection_pool(address, options)
        self._place = f"Redis at {host_and_port(split_url(address, EXAMPLE))}"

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
        return _Pipeline(connection, self._stream, self.options, max_bytes)


def connection_pool(url: str, tls: TlsOptions) -> ConnectionPool:
    """Connects to nothing yet. Raises ValueError."""
    parts = split_url(url, EXAMPLE)
    tls.check_tls(in_use=parts.scheme == "rediss")
    query = query_of(parts, QUERY + TLS_QUERY if parts.scheme == "rediss" else QUERY)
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
    if "ssl_cert_reqs" in query:  # Celery writes CERT_NONE
        query["ssl_cert_reqs"] = query["ssl_cert_reqs"].lower().removeprefix("cert_")
        settings["ssl_check_hostname"] = query["ssl_cert_reqs"] != "none"
    query.pop("socket_timeout", None)  # the route's timeout rules, and an idle link would time out
    try:
        pool = ConnectionPool.from_url(parts._replace(query=urlencode(query)).geturl(), **settings)
        pool.make_connection()  # type: ignore[no-untyped-call]
    except (TypeError, ValueError, RedisError):
        raise ValueError(
            f"redis-py does not accept the value of {' or '.join(query)} in the address"
        ) from None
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
        self, connection: AbstractConnection, stream: Template, options: RedisOptions, max_bytes: int
    ) -> None:
        super().__init__()
        self._connection = connection
        self._stream = stream
        self._entry_id = (b"MAXLEN", b"~", options.max_length, b"*") if options.max_length else (b"*",)
        self._has_one_stream = "{" not in options.stream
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

    def _refusal(self, error: ResponseError) -> Exception:
        text = f"Redis refused it: {error}"
        if isinstance(error, MovedError | ClusterError):
            return Unreachable("the address leads to a node of Redis Cluster, which is not supported")
        if isinstance(error, NoPermissionError) and (self._has_one_stream or "xadd" in str(error).lower()):
            return Unreachable(text)
        if isinstance(error, OutOfMemoryError) or _is_servers_fault(str(error)):
            return Unreachable(text)
        return BrokerError(text)

    async def _read(self) -> None:
        try:
            while True:
                result: Exception | None = None
                try:
                    await self._connection.read_response()
                except ReadOnlyError:
                    self.lose(Unreachable("the address leads to a read-only Redis replica"))
                    return
                except ResponseError as error:
                    result = self._refusal(error)
                answers, index = self._unanswered.popleft()
                answers.give(index, result)
        except Exception as error:
            self.lose(Lost(f"the connection to Redis was lost: {error}"))
