"""What SQS and SNS share: credentials, the form of an entry, and batch calls with a result for each."""

import asyncio
import json
import logging
import re
from base64 import b64encode
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from boto3.session import Session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from pool import Secret
from relay.destinations.batches import within
from relay.destinations.broker import Broker, dedupe_ids
from relay.destinations.headers import escaped
from relay.destinations.link import Answers, BrokerError, Link, Lost, Suspect
from relay.destinations.network import TlsOptions, connecting, split_url
from relay.errors import Reject
from relay.message import Message
from relay.options import RouteOptions

logging.getLogger("botocore").setLevel(logging.WARNING)  # below that it logs payloads and signatures

THREADS = 32
MAX_ATTRIBUTES = 10
MAX_BYTES = 1024 * 1024
_has_illegal_text = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]").search
_is_attribute = re.compile(r"(?i)(?!aws\.|amazon\.|relay-)[\w-]+(\.[\w-]+)*", re.ASCII).fullmatch
_is_group = re.compile(r"[!-~]{1,128}").fullmatch
_is_hopeless = re.compile(
    r"(?i)InvalidMessageContents|BatchRequestTooLong|Parameter\w*: .*(too long|shorter than|longer than)"
).search
# The queue, the topic, the login or the service is gone, whatever the message.
_is_outage = re.compile(
    "NonExistentQueue|QueueDoesNotExist|^NotFound|ExpiredToken|InvalidClientTokenId|UnrecognizedClient"
    "|SignatureDoesNotMatch|InvalidSecurity|ServiceUnavailable"
).search


@dataclass(frozen=True)
class AwsOptions:
    region: str | None = None
    endpoint_url: str | None = None
    access_key_id: str | None = None
    secret_access_key: Secret | None = None
    ca_file: Path | None = None

    def __post_init__(self) -> None:
        if bool(self.access_key_id) != bool(self.secret_access_key):
            raise ValueError("access_key_id and secret_access_key go together")
        if self.endpoint_url and not re.match("https?://", self.endpoint_url):
            raise ValueError("endpoint_url must start with https:// or http://")
        if self.endpoint_url:
            split_url(self.endpoint_url, "https://sqs.eu-west-1.amazonaws.com")
        TlsOptions(ca_file=self.ca_file).check_tls(in_use=True)


def make_client(service: str, region: str | None, options: AwsOptions, *, connect: float, read: float) -> Any:
    """Blocks, since finding credentials may need the network. The client never retries by itself."""
    session = Session(options.access_key_id, options.secret_access_key, region_name=options.region or region)
    config = Config(
        connect_timeout=connect,
        read_timeout=read,
        retries={"total_max_attempts": 1},
        max_pool_connections=THREADS,
        parameter_validation=False,
        tcp_keepalive=True,
    )
    verify = str(options.ca_file) if options.ca_file else None
    return session.client(service, endpoint_url=options.endpoint_url, verify=verify, config=config)


class AwsBroker(Broker):
    """boto3 blocks, so each call runs on a thread."""

    Options = AwsOptions
    batch_size = 10
    concurrency = THREADS * batch_size

    service: ClassVar[str]
    body_field: ClassVar[str]
    batch_bytes: ClassVar[int]

    def __init__(self, name: str, route: RouteOptions, options: AwsOptions, target: str, region: str | None):
        super().__init__(name, route, options)
        self.place = f"{self.service.upper()} {target}"
        self._fifo = target.endswith(".fifo")
        self._region = region
        self._dedupe_id = dedupe_ids(name)
        self._client: Any = None

    def find_target(self, client: Any) -> Callable[[list[dict[str, Any]]], Any]:
        """Asks AWS for the queue or topic, and returns the call that sends entries to it."""
        raise NotImplementedError

    async def connect(self) -> Link:
        link = _Calls(self)
        async with connecting(self.place, self.patience, BotoCoreError, ClientError):
            link.call = await asyncio.get_running_loop().run_in_executor(link.threads, self._connect)
        return link

    async def close(self) -> None:
        await super().close()
        if self._client:
            self._client.close()

    def _connect(self) -> Callable[[list[dict[str, Any]]], Any]:
        self._client = self._client or make_client(
            self.service, self._region, self.options, connect=self.patience, read=self.route.timeout
        )
        return self.find_target(self._client)

    def entry(self, index: int, message: Message) -> "_Entry":
        body, attributes = _body_and_attributes(message)
        size = len(body.encode()) + sum(
            len(f"{name}String{text}".encode()) for name, text in attributes.items()
        )
        if size > MAX_BYTES:
            raise Reject(f"its {size} bytes are over {self.service.upper()}'s limit of {MAX_BYTES}")
        typed = {name: {"DataType": "String", "StringValue": text} for name, text in attributes.items()}
        fields = {"Id": str(index), self.body_field: body, "MessageAttributes": typed}
        if self._fifo:
            group = message.id_text if message.key is None else message.key
            fields["MessageGroupId"] = group if _is_group(group) else sha256(group.encode()).hexdigest()
            fields["MessageDeduplicationId"] = self._dedupe_id(message)
        return _Entry(index, size, fields)


class _Entry(NamedTuple):
    position: int
    size: int
    fields: dict[str, Any]


class _Calls(Link):
    call: Callable[[list[dict[str, Any]]], Any]

    def __init__(self, broker: AwsBroker) -> None:
        super().__init__()
        self.threads = ThreadPoolExecutor(THREADS, thread_name_prefix="relay-aws")
        self._broker = broker

    async def publish(self, messages: Sequence[Message], answers: Answers) -> None:
        entries = []
        for index, message in enumerate(messages):
            try:
                entries.append(self._broker.entry(index, message))
            except Reject as error:
                answers.give(index, error)
        groups = within(self._broker.batch_bytes, entries, lambda entry: entry.size)
        await asyncio.gather(*(self._send(group, answers) for group in groups))
        answers.give_rest(BrokerError(f"{self._broker.place} gave no result for it"))

    async def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)

    async def _send(self, entries: list[_Entry], answers: Answers) -> None:
        place = self._broker.place
        call = partial(self.call, [entry.fields for entry in entries])
        try:
            reply = await asyncio.get_running_loop().run_in_executor(self.threads, call)
        except BotoCoreError as error:
            self.lose(Lost(f"{place}: {error}"))
            return
        except ClientError as error:
            cause = error.response.get("Error", {})
            failure = _refusal(place, cause)
            if _is_outage(str(cause.get("Code"))):
                self.lose(Lost(str(failure)))
            for entry in entries:
                answers.give(entry.position, Suspect(failure) if isinstance(failure, Reject) else failure)
        else:
            for sent in reply.get("Successful", ()):
                answers.give(int(sent["Id"]), None)
            for refused in reply.get("Failed", ()):
                answers.give(int(refused["Id"]), _refusal(place, refused))


def _refusal(place: str, error: dict[str, Any]) -> Exception:
    text = f"{error.get('Code')}: {error.get('Message', '')}"
    return (Reject if _is_hopeless(text) else BrokerError)(f"{place} refused it: {text}")


def _body_and_attributes(message: Message) -> tuple[str, dict[str, str]]:
    """A body or an attribute must be text that XML allows, and must not be empty."""
    attributes = {"relay-id": message.id_text, "relay-topic": escaped(message.topic)}
    if message.key:
        attributes["relay-key"] = escaped(message.key)
    if not message.body:
        body, attributes["relay-encoding"] = "-", "empty"
    elif message.binary or _has_illegal_text(body := message.body.decode()):
        body, attributes["relay-encoding"] = b64encode(message.body).decode(), "base64"
    headers = message.headers
    if len(attributes) + len(headers) <= MAX_ATTRIBUTES and all(
        len(name) <= 256 and _is_attribute(name) and value and not _has_illegal_text(value)
        for name, value in headers.items()
    ):
        return body, attributes | headers
    return body, attributes | {"relay-headers": json.dumps(headers)}
