"""What the destinations on AWS share: credentials, and batch calls with a result for each entry."""

import asyncio
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from boto3.session import Session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError
from botocore.exceptions import ConnectionError as NotConnected

from pool import Secret
from relay.destinations.batches import within
from relay.destinations.broker import Broker
from relay.destinations.link import Answers, BrokerError, Link, Lost, Postponed, Suspect
from relay.destinations.network import TlsOptions, connecting, split_url
from relay.errors import Reject, Unreachable
from relay.message import Message

logging.getLogger("botocore").setLevel(logging.WARNING)  # below that it logs payloads and signatures

Errors = dict[int, tuple[str | None, str | None] | None]
"""By an entry's place in its call: None if it was taken, or else AWS's code and words."""
Call = Callable[[list[dict[str, Any]]], Errors]

THREADS = 32
_is_hopeless = re.compile(
    r"(?i)InvalidMessageContents|BatchRequestTooLong|MalformedDetail"
    r"|(Parameter|Validation|InvalidArgument)\w*: "
    r".*(too long|shorter than|longer than|less than or equal|size)"
).search
_is_denial = re.compile("AccessDenied|AuthorizationError").search
_is_throttling = re.compile("Throttl|ThroughputExceeded|LimitExceeded|OverLimit|TooManyRequests").search
# The target, its key, the login or the service is gone, whatever the message.
_is_outage = re.compile(
    "(?i)NonExistentQueue|QueueDoesNotExist|NotFound|ExpiredToken|InvalidClientTokenId|UnrecognizedClient|^Kms"
    "|Signature|InvalidSecurity|ServiceUnavailable|RequestExpired|OptInRequired|NotAuthorizedForSource"
).search


@dataclass(frozen=True)
class AwsOptions:
    region: str | None = None
    endpoint_url: str | None = None
    access_key_id: str | None = None
    secret_access_key: Secret | None = None
    session_token: Secret | None = None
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
    keys = options.access_key_id, options.secret_access_key, options.session_token
    session = Session(*keys, region_name=options.region or region)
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


class Target(NamedTuple):
    """A queue, a topic, a stream or a bus."""

    name: str
    account: str | None = None
    region: str | None = None
    arn: str | None = None

    @classmethod
    def parse(cls, address: str, service: str, kind: str, name: str) -> Self | None:
        """From its name or its ARN, in which `kind` goes before the name."""
        arn = rf"arn:[a-z-]+:{service}:(?P<region>[a-z0-9-]+):(?P<account>\d{{12}}):{kind}"
        if match := re.fullmatch(rf"\w+:(//)?(?P<whole>({arn})?(?P<name>{name}))/?", address, re.ASCII):
            return cls(match["name"], match["account"], match["region"], match["region"] and match["whole"])
        return None


class Entry(NamedTuple):
    size: int
    fields: dict[str, Any]


class AwsBroker(Broker):
    """boto3 blocks, so each call runs on a thread."""

    Options: ClassVar[type[Any]] = AwsOptions
    batch_size = 10
    concurrency = THREADS * batch_size

    service: ClassVar[str]
    title: ClassVar[str]
    max_bytes: ClassVar[int] = 1024 * 1024
    batch_bytes: ClassVar[int] = 1024 * 1024

    def parse(self, address: str) -> Target:
        raise NotImplementedError

    def entry(self, message: Message) -> Entry:
        """May raise `Reject`."""
        raise NotImplementedError

    def find_target(self, client: Any) -> Call:
        """Asks AWS for the target, and returns the call that sends entries to it."""
        raise NotImplementedError

    def configure(self, address: str, options: Any) -> None:
        self.target = self.parse(address)
        self.place = f"{self.title} {self.target.name}"
        self.client: Any = None

    async def connect(self) -> Link:
        link = _Calls(self)
        async with connecting(self.place, self.patience, BotoCoreError, ClientError):
            link.call = await asyncio.get_running_loop().run_in_executor(link.threads, self._connect)
        return link

    async def close(self) -> None:
        await super().close()
        if self.client:
            self.client.close()

    def _connect(self) -> Call:
        self.client = client = self.client or make_client(
            self.service, self.target.region, self.options, connect=self.patience, read=self.route.timeout
        )
        try:
            return self.find_target(client)
        except (BotoCoreError, ClientError) as error:
            if not isinstance(error, NotConnected | HTTPClientError):
                self.client = None  # boto3 looks for credentials only when it makes a client
            raise


class _Calls(Link):
    call: Call

    def __init__(self, broker: AwsBroker) -> None:
        super().__init__()
        self.threads = ThreadPoolExecutor(THREADS, thread_name_prefix="relay-aws")
        self._broker = broker

    async def publish(self, messages: Sequence[Message], answers: Answers) -> None:
        broker, entries = self._broker, []
        for index, message in enumerate(messages):
            try:
                if (entry := broker.entry(message)).size > broker.max_bytes:
                    raise Reject(
                        f"its {entry.size} bytes are over {broker.title}'s limit of {broker.max_bytes}"
                    )
                entries.append((index, entry))
            except Reject as error:
                answers.give(index, error)
        groups = within(broker.batch_bytes, entries, lambda numbered: numbered[1].size)
        await asyncio.gather(*(self._send(dict(group), answers) for group in groups))
        answers.give_rest(BrokerError(f"{broker.place} gave no result for it"))

    async def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)

    async def _send(self, entries: dict[int, Entry], answers: Answers) -> None:
        place, indexes = self._broker.place, list(entries)
        call = partial(self.call, [entry.fields for entry in entries.values()])
        try:
            errors = await asyncio.get_running_loop().run_in_executor(self.threads, call)
        except BotoCoreError as error:
            self.lose(Lost(f"{place}: {error}"))
        except ClientError as error:
            failure = _refusal_of_call(place, error)
            for index in indexes:
                answers.give(index, failure)
            if isinstance(failure, Unreachable) and not _is_throttling(str(failure)):
                self._broker.client = None  # so that the next link finds the credentials afresh
                self.lose(failure)
        else:
            for n, refused in errors.items():
                answers.give(indexes[n], refused and _refusal(place, *refused))


@contextmanager
def unless_denied() -> Iterator[None]:
    """A role that may only send is refused a look at its target, which still shows that AWS answers."""
    try:
        yield
    except ClientError as error:
        code = str(error.response.get("Error", {}).get("Code"))
        if not (_is_denial(code) or _is_throttling(code)):
            raise


def errors_in_order(results: list[dict[str, Any]], *, proof: str) -> Errors:
    """For a reply with one result for each entry, in which one that was taken has the field `proof`."""
    return {
        n: None if result.get(proof) else (result.get("ErrorCode"), result.get("ErrorMessage"))
        for n, result in enumerate(results)
    }


def _refusal(place: str, code: str | None, words: str | None) -> Exception:
    cause = f"{code}: {words or ''}"
    text, code = f"{place} refused it: {cause}", str(code)
    if _is_throttling(code):
        return Postponed(text)
    if _is_outage(code) or _is_denial(code):
        return Unreachable(text)
    return (Reject if _is_hopeless(cause) else BrokerError)(text)


def _refusal_of_call(place: str, error: ClientError) -> Exception:
    cause = error.response.get("Error", {})
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 400)
    failure = _refusal(place, cause.get("Code"), cause.get("Message"))
    if isinstance(failure, Postponed | Unreachable) or status >= 500 or status in (401, 403, 429):
        return Unreachable(str(failure))
    return Suspect(failure)
