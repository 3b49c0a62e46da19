"""Brokers' addresses, as the relay and as other tools write them. No error quotes a credential."""

import re
from collections.abc import Collection
from urllib.parse import SplitResult, parse_qsl

from relay.destinations.network import host_and_port, split_url

_SCHEMES = {
    "pyamqp": "amqp",  # Celery's
    "amqp+ssl": "amqps",
    "kafka+ssl": "kafkas",  # Heroku's
    "plaintext": "kafka",  # the names of Kafka's own listeners
    "sasl_plaintext": "kafka",
    "sasl_ssl": "kafkas",
    "valkey": "redis",
    "valkeys": "rediss",
    "tls": "natss",
    "mqtt+ssl": "mqtts",
}
_ARN_SERVICES = {"sqs": "sqs", "sns": "sns", "kinesis": "kinesis", "events": "eventbridge"}
_is_queue_url = re.compile(r"(?i)https://sqs\.[a-z0-9-]+\.amazonaws\.com(\.cn)?/\d{12}/[\w.-]+/?").fullmatch


def canonical(address: str | None) -> str:
    """With the scheme that the relay knows it by."""
    address = (address or "").strip()
    scheme, colon, rest = address.partition(":")
    scheme = scheme.lower()
    if scheme == "arn" and (service := _ARN_SERVICES.get([*rest.split(":"), ""][1])):
        return f"{service}://{address}"
    return f"{'sqs' if _is_queue_url(address) else _SCHEMES.get(scheme, scheme)}{colon}{rest}"


def scheme_of(address: str | None) -> str:
    return canonical(address).partition(":")[0]


def split_cluster_url(url: str, example: str) -> tuple[SplitResult, list[str]]:
    """A URL with servers joined by commas: the parts of the first, and `host:port` for each."""
    scheme = scheme_of(url)
    logins, names = set(), list[str]()
    # Hosted clusters hand out lists in which each server repeats the scheme, and perhaps the login.
    for whole in re.split(r",\s*(?=[\w+]+://)", url):
        if scheme_of(whole) != scheme:
            raise ValueError("the servers of the address must all have the same scheme")
        login, at, hosts = whole.partition("://")[2].rpartition("@")
        logins |= {login + at} - {""}
        names += hosts.split(",")
    if len(logins) > 1:
        raise ValueError("the servers of the address must all have the same user and password")
    servers = [split_url(f"{scheme}://{''.join(logins)}{name.strip()}", example) for name in names]
    for server in servers:
        if server.path.strip("/") or server.fragment:
            raise ValueError(f"the address must look like {example}, with no path after the port")
        query_of(server, ())
    return servers[0], [host_and_port(server) for server in servers]


def query_of(parts: SplitResult, known: Collection[str]) -> dict[str, str]:
    """Raises ValueError, naming the first parameter that is not known."""
    if "@" in parts.path + parts.query + parts.fragment:
        raise ValueError("the address has an @ after its host. Percent-encode any /, ? or # in the password")
    query = dict(parse_qsl(parts.query, keep_blank_values=True))
    for name in query:
        if name not in known:
            others = f"It may have: {', '.join(sorted(known))}" if known else "It may have none"
            raise ValueError(f"the address's query has the parameter {name[:40]!r}. {others}")
    return query
