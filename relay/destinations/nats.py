"""`nats://` and `natss://`: JetStream, acknowledged by the stream that stored the message."""

import asyncio
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import orjson
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import Error as NatsError
from nats.errors import NoServersError
from nats.js.errors import NotFoundError

from relay.destinations.broker import Broker, dedupe_ids
from relay.destinations.headers import ascii_headers, escaped
from relay.destinations.link import Answers, BrokerError, Link, Lost, Result
from relay.destinations.network import TlsOptions, connecting, describe, split_cluster_url
from relay.destinations.template import Template, template
from relay.errors import Reject
from relay.message import Message
from relay.options import RouteOptions

EXAMPLE = "nats://user:password@host:4222,other:4222"
TOO_LARGE = (10054, 10097)  # JetStream's codes for a message and for its headers
MAX_SUBJECT_BYTES = 3000  # the server hangs up on a command line over 4 kB
SILENCE_SECONDS = 1.0
_is_subject = re.compile(r"[^\s.*>\x00-\x1f]+(\.[^\s.*>\x00-\x1f]+)*").fullmatch
_is_reserved = re.compile(r"nats-.*|status|description").fullmatch


@dataclass(frozen=True)
class NatsOptions(TlsOptions):
    subject: str = "{topic}"
    credentials_file: Path | None = None


class JetStream(Broker):
    Options = NatsOptions

    def __init__(self, name: str, route: RouteOptions, options: NatsOptions) -> None:
        super().__init__(name, route, options)
        self._settings = client_settings(route.to, options)
        self._subject = template("subject", options.subject)

    async def connect(self) -> Link:
        link = _Publisher(self._checked_subject, dedupe_ids(self.name))
        await link.connect(self._settings, self.patience)
        return link

    def _checked_subject(self, message: Message) -> str:
        subject = self._subject(message)
        if not _is_subject(subject) or len(subject.encode()) > MAX_SUBJECT_BYTES:
            raise Reject(f"{subject[:300]!r} is not a NATS subject: words joined by dots, without * or >")
        # Otherwise a topic could be a command, such as $JS.API.STREAM.DELETE.orders.
        if subject[0] == "$" and not self.options.subject.startswith("$"):
            raise Reject(f"{subject!r} starts with $, which NATS keeps for its own subjects")
        return subject


def client_settings(url: str | None, options: NatsOptions) -> dict[str, Any]:
    """Arguments for `nats.connect`. Raises ValueError."""
    parts, servers = split_cluster_url(url, EXAMPLE)
    options.check_tls(in_use=parts.scheme == "natss")
    settings: dict[str, Any] = {"servers": [f"nats://{server}" for server in servers], "name": "outbox-relay"}
    if parts.scheme == "natss":
        settings["tls"] = options.tls_context()
    if parts.password is not None:
        settings |= {"user": unquote(parts.username or ""), "password": unquote(parts.password)}
    elif parts.username:
        settings["token"] = unquote(parts.username)
    if options.credentials_file:
        if not options.credentials_file.is_file():
            raise ValueError(f"credentials_file {options.credentials_file} does not exist")
        settings["user_credentials"] = str(options.credentials_file)
    return settings


class _Publisher(Link):
    """Publishes with a reply subject and reads the replies, which spares a future for each message."""

    def __init__(self, subject: Template, dedupe_id: Callable[[Message], str]) -> None:
        super().__init__()
        self._subject = subject
        self._dedupe_id = dedupe_id
        self._client = Client()
        self._inbox = self._client.new_inbox()
        self._count = 0
        self._unanswered: dict[str, tuple[Answers, int, str]] = {}
        self._last_error: Exception = NoServersError()

    async def connect(self, settings: dict[str, Any], seconds: float) -> None:
        async with connecting(f"NATS at {', '.join(settings['servers'])}", seconds, NatsError):
            try:
                await self._client.connect(
                    **settings,
                    allow_reconnect=False,
                    max_reconnect_attempts=1,
                    reconnect_time_wait=0,
                    error_cb=self._failed,
                    closed_cb=self._closed,
                )
                await self._client.subscribe(f"{self._inbox}.*", cb=self._answered)
            except BaseException as error:
                with suppress(Exception):
                    await self._client.close()
                raise self._last_error if isinstance(error, NoServersError) else error from None

    async def publish(self, messages: Sequence[Message], answers: Answers) -> None:
        for index, message in enumerate(messages):
            try:
                subject, headers = self._subject(message), self._headers(message)
            except Reject as error:
                answers.give(index, error)
                continue
            self._count += 1
            reply = f"{self._inbox}.{self._count}"
            self._unanswered[reply] = answers, index, subject
            try:
                await self._client.publish(subject, message.body, reply, headers)
            except (NatsError, OSError) as error:
                self.lose(Lost(f"the connection to NATS was lost: {describe(error)}"))
            if not self.open:
                return
        if not (await asyncio.wait([answers.complete], timeout=SILENCE_SECONDS))[0]:
            await self._fail_subjects_without_stream(answers)

    async def close(self) -> None:
        await self._client.close()

    def _headers(self, message: Message) -> dict[str, str]:
        headers = ascii_headers(message.headers, _is_reserved) if message.headers else {}
        headers["Nats-Msg-Id"] = self._dedupe_id(message)
        headers["relay-id"] = message.id_text
        headers["relay-topic"] = escaped(message.topic)
        if message.key is not None:
            headers["relay-key"] = escaped(message.key)
        # The server counts the headers too, and hangs up on a message that is too large.
        size = len("NATS/1.0\r\n\r\n") + len(message.body)
        for name, value in headers.items():
            size += len(name) + len(value) + 4
        if size > self._client.max_payload:
            raise Reject(f"its {size} bytes are over NATS's max_payload of {self._client.max_payload}")
        return headers

    async def _fail_subjects_without_stream(self, answers: Answers) -> None:
        """The server says so by itself only when no plain subscriber listens to the subject either."""
        for subject in {subject for owner, _, subject in self._unanswered.values() if owner is answers}:
            try:
                await self._client.jetstream().find_stream_name_by_subject(subject)
            except NotFoundError:
                self._fail(subject.__eq__, _no_stream(subject))
            except NatsError:  # this user may not ask
                return

    def _fail(self, has_subject: Callable[[str], bool], error: Exception) -> None:
        for reply, (answers, index, subject) in list(self._unanswered.items()):
            if has_subject(subject):
                del self._unanswered[reply]
                answers.give(index, error)

    async def _answered(self, reply: Msg) -> None:
        try:
            answer = orjson.loads(reply.data) if reply.data else None
        except ValueError:
            return
        from_stream = isinstance(answer, dict) and "stream" in answer and "seq" in answer
        no_listener = reply.headers and reply.headers.get("Status") == "503"
        # Any plain subscriber may reply as well, and that says nothing of the stream.
        if (from_stream or no_listener) and (sent := self._unanswered.pop(reply.subject, None)):
            answers, index, subject = sent
            answers.give(index, _result(answer, subject))

    async def _failed(self, error: Exception) -> None:
        self._last_error = error
        if denied := re.search(r'permissions violation for publish to "(.*)"', str(error), re.IGNORECASE):
            refusal = BrokerError(f"this NATS user may not publish to {denied[1]!r}")
            self._fail(lambda subject: subject.lower() == denied[1].lower(), refusal)  # the client lowers it

    async def _closed(self) -> None:
        self.lose(Lost(f"the connection to NATS was lost: {self._client.last_error}"))


def _result(answer: Any, subject: str) -> Result:
    if answer is None:
        return _no_stream(subject)
    if error := answer.get("error"):
        kind = Reject if error.get("err_code") in TOO_LARGE else BrokerError
        return kind(f"JetStream refused it: {error.get('description')}")
    return None


def _no_stream(subject: str) -> BrokerError:
    return BrokerError(f"no JetStream stream takes the subject {subject!r}")
