"""`nats://` and `natss://`: JetStream, acknowledged by the stream that stored the message."""

import asyncio
import re
import time
from base64 import b64encode
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote
from uuid import uuid4

import nkeys  # type: ignore[import-untyped]
import orjson
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import Error as NatsError
from nats.errors import NoServersError
from nats.js.errors import NotFoundError, ServiceUnavailableError

from relay.destinations.addresses import split_cluster_url
from relay.destinations.broker import Broker, dedupe_id
from relay.destinations.headers import ascii_headers, escaped
from relay.destinations.link import Answers, BrokerError, Link, Lost, Result
from relay.destinations.network import TlsOptions, connecting, describe
from relay.destinations.template import Template, template
from relay.errors import Reject, Unreachable
from relay.message import Message

EXAMPLE = "nats://user:password@host:4222,other:4222"
TOO_LARGE = (10054, 10097)  # JetStream's codes for a message and for its headers
# Its codes for an account's limits, a lost quorum, the server's limits, a full stream and being switched off.
CANNOT_STORE = (10002, 10008, 10023, 10028, 10039, 10047, 10076, 10077)
MAX_SUBJECT_BYTES = 3000  # the server hangs up on a command line over 4 kB
SILENCE_SECONDS = 1.0
ASK_SECONDS = 2.0
_is_subject = re.compile(r"[^\s.*>\x00-\x1f]+(\.[^\s.*>\x00-\x1f]+)*").fullmatch
_find_credential = re.compile(r"-{3,}BEGIN [\w ]*(JWT|SEED)-{3,}\s+([\w.=-]+)\s").findall
_is_reserved = re.compile(r"nats-.*|status|description").fullmatch


@dataclass(frozen=True)
class NatsOptions(TlsOptions):
    subject: str = "{topic}"
    credentials_file: Path | None = None
    inbox_prefix: str = "_INBOX"


class JetStream(Broker):
    Options = NatsOptions

    def configure(self, address: str, options: NatsOptions) -> None:
        client_settings(address, options)
        self._address = address
        self._subject = template("subject", options.subject)

    async def connect(self) -> Link:
        try:
            settings = client_settings(self._address, self.options)  # reads the credentials file again
        except ValueError as error:
            raise Unreachable(str(error)) from None
        link = _Publisher(self._checked_subject, partial(dedupe_id, self.name), self.options)
        await link.connect(settings, self.patience)
        return link

    def _checked_subject(self, message: Message) -> str:
        subject = self._subject(message)
        if not _is_subject(subject) or len(subject.encode()) > MAX_SUBJECT_BYTES:
            raise Reject(f"{subject[:300]!r} is not a NATS subject: words joined by dots, without * or >")
        # Otherwise a topic could be a command, such as $JS.API.STREAM.DELETE.orders.
        if subject[0] == "$" and not self.options.subject.startswith("$"):
            raise Reject(f"{subject!r} starts with $, which NATS keeps for its own subjects")
        return subject


def client_settings(url: str, options: NatsOptions) -> dict[str, Any]:
    """Arguments for `nats.connect`. Raises ValueError."""
    parts, servers = split_cluster_url(url, EXAMPLE)
    options.check_tls(in_use=parts.scheme == "natss")
    settings: dict[str, Any] = {"servers": [f"nats://{server}" for server in servers], "name": "outbox-relay"}
    if not _is_subject(options.inbox_prefix):
        raise ValueError("inbox_prefix must be words joined by dots, without * or >")
    settings["inbox_prefix"] = options.inbox_prefix
    if parts.scheme == "natss":
        settings["tls"] = options.tls_context()
    if parts.password is not None:
        settings |= {"user": unquote(parts.username or ""), "password": unquote(parts.password)}
    elif parts.username:
        settings["token"] = unquote(parts.username)
    if options.credentials_file:
        settings |= _credentials(options.credentials_file)
    return settings


def _credentials(path: Path) -> dict[str, Any]:
    """The client's own reader keeps a line's CR, and loops for ever on a file that has no JWT."""
    try:
        found = dict(_find_credential(path.read_text("utf-8-sig", "replace")))
        jwt, keys = found["JWT"].encode(), nkeys.from_seed(bytearray(found["SEED"].encode()))
        keys.sign(b"")
    except OSError as error:
        raise ValueError(f"credentials_file {path} cannot be read: {describe(error)}") from None
    except KeyError as part:
        raise ValueError(
            f"credentials_file {path} has no {part.args[0]}. Give a user's .creds file"
        ) from None
    except (nkeys.NkeysError, ValueError):
        raise ValueError(f"credentials_file {path} has a seed that is not valid") from None
    return {"user_jwt_cb": lambda: jwt, "signature_cb": lambda nonce: b64encode(keys.sign(nonce.encode()))}


class _Sent(NamedTuple):
    answers: Answers
    position: int
    subject: str
    body: bytes
    headers: dict[str, str]
    is_second_try: bool = False


class _Publisher(Link):
    """Publishes with a reply subject and reads the replies, which spares a future for each message."""

    def __init__(self, subject: Template, dedupe_id: Callable[[Message], str], options: NatsOptions) -> None:
        super().__init__()
        self._subject = subject
        self._dedupe_id = dedupe_id
        self._client = Client()
        self._has_one_subject = "{" not in options.subject
        self._inbox = f"{options.inbox_prefix}.{uuid4().hex}"
        self._count = 0
        self._unanswered: dict[str, _Sent] = {}
        self._streams: dict[str, bool | None] = {}
        self._streams_known_until = 0.0
        self._denied_inbox: Unreachable | None = None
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
                # A refusal comes before the second answer. The first ping may overtake the subscription.
                await self._client.flush()
                await self._client.flush()
                if self._denied_inbox:
                    raise self._denied_inbox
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
            await self._send(_Sent(answers, index, subject, message.body, headers))
            if not self.open:
                return
        if not (await asyncio.wait([answers.complete], timeout=SILENCE_SECONDS))[0]:
            await self._fail_subjects_without_stream(answers)

    async def close(self) -> None:
        await self._client.close()

    async def _send(self, sent: _Sent) -> None:
        self._count += 1
        reply = f"{self._inbox}.{self._count}"
        self._unanswered[reply] = sent
        try:
            await self._client.publish(sent.subject, sent.body, reply, sent.headers)
        except (NatsError, OSError) as error:
            self.lose(Lost(f"the connection to NATS was lost: {describe(error)}"))

    def _of_subject(self, text: str) -> Exception:
        """Where all messages have the same subject, its fault is the whole route's."""
        return (Unreachable if self._has_one_subject else BrokerError)(text)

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
        for subject in {sent.subject for sent in self._unanswered.values() if sent.answers is answers}:
            if await self._has_stream(subject) is False:
                self._fail(subject.__eq__, self._of_subject(_no_stream(subject)))

    async def _has_stream(self, subject: str) -> bool | None:
        """None if this user may not ask. An answer serves for a second."""
        if time.monotonic() > self._streams_known_until:
            self._streams.clear()
        if subject not in self._streams:
            found: bool | None = True
            try:
                await self._client.jetstream(timeout=ASK_SECONDS).find_stream_name_by_subject(subject)
            except NotFoundError:
                found = False
            except NatsError as error:  # without a quorum JetStream cannot say, and stores nothing either
                found = isinstance(error, ServiceUnavailableError) or None
            if not self._streams:
                self._streams_known_until = time.monotonic() + 1
            self._streams[subject] = found
        return self._streams[subject]

    def _fail(self, has_subject: Callable[[str], bool], error: Exception) -> None:
        for reply, sent in list(self._unanswered.items()):
            if has_subject(sent.subject):
                del self._unanswered[reply]
                sent.answers.give(sent.position, error)

    async def _answered(self, reply: Msg) -> None:
        try:
            answer: Any = orjson.loads(reply.data) if reply.data else None
        except ValueError:
            return
        from_stream = isinstance(answer, dict) and "stream" in answer and "seq" in answer
        no_listener = reply.headers and reply.headers.get("Status") == "503"
        # Any plain subscriber may reply as well, and that says nothing of the stream.
        if not ((from_stream or no_listener) and (sent := self._unanswered.pop(reply.subject, None))):
            return
        if not from_stream and await self._has_stream(sent.subject):
            sent.answers.give(sent.position, Unreachable("JetStream is off, or the stream has no leader"))
        elif not from_stream:
            sent.answers.give(sent.position, self._of_subject(_no_stream(sent.subject)))
        elif answer.get("duplicate") and not answer["seq"] and not sent.is_second_try:
            # A replicated stream remembers the id of a message that it refused, and has not stored it.
            headers = sent.headers | {"Nats-Msg-Id": uuid4().hex}
            await self._send(sent._replace(headers=headers, is_second_try=True))
        else:
            sent.answers.give(sent.position, _result(answer))

    async def _failed(self, error: Exception) -> None:
        self._last_error = error
        if denied := re.search(r'permissions violation for publish to "(.*)"', str(error), re.IGNORECASE):
            refusal = self._of_subject(f"this NATS user may not publish to {denied[1]!r}")
            self._fail(lambda subject: subject.lower() == denied[1].lower(), refusal)  # the client lowers it
        elif "permissions violation for subscription" in str(error).lower():
            self._denied_inbox = Unreachable(
                f"this NATS user may not subscribe to {self._inbox.rpartition('.')[0]}.>, where "
                "acknowledgements arrive. Allow that, or set inbox_prefix to what it may subscribe to."
            )
            self.lose(self._denied_inbox)

    async def _closed(self) -> None:
        self.lose(Lost(f"the connection to NATS was lost: {self._client.last_error}"))


def _result(answer: dict[str, Any]) -> Result:
    if error := answer.get("error"):
        code, text = error.get("err_code"), f"JetStream refused it: {error.get('description')}"
        if code in CANNOT_STORE and "per subject" not in text:
            return Unreachable(text)
        return (Reject if code in TOO_LARGE else BrokerError)(text)
    return None if answer["seq"] else BrokerError("JetStream answered, but gave it no sequence number")


def _no_stream(subject: str) -> str:
    return f"no JetStream stream takes the subject {subject!r}"
