"""librdkafka's settings for reaching a cluster, for a producer or a consumer."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import Any, Literal
from urllib.parse import unquote

from confluent_kafka import KafkaException

from pool import Secret, current, register_secret
from relay.destinations.addresses import split_cluster_url
from relay.destinations.link import Lost
from relay.destinations.network import TlsOptions, split_url
from relay.failures import describe

# librdkafka logs every failed connection. The relay reports it once.
client_log = logging.getLogger("librdkafka")
client_log.setLevel(logging.CRITICAL)

EXAMPLE = "kafka://user:password@host:9092,other:9092"
TOKEN_IS_READ_EVERY = 60.0


@dataclass(frozen=True)
class KafkaClientOptions(TlsOptions):
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] = "PLAIN"
    oauth_token_url: str | None = None
    oauth_scope: str | None = None
    oauth_token: Secret | None = None
    oauth_callback: str | None = None
    client: dict[str, Secret | int | bool] = field(default_factory=dict)


def client_settings(url: str, options: KafkaClientOptions) -> dict[str, Any]:
    """Raises ValueError."""
    parts, servers = split_cluster_url(url, EXAMPLE)
    secure = parts.scheme == "kafkas"
    options.check_tls(in_use=secure)
    login = _login(unquote(parts.username or ""), unquote(parts.password or ""), options)
    settings: dict[str, Any] = {
        "bootstrap.servers": ",".join(servers),
        "client.id": "outbox-relay",
        "security.protocol": ("sasl_" if login else "") + ("ssl" if secure else "plaintext"),
        "socket.keepalive.enable": True,
        "logger": client_log,
        **login,
    }
    files = {
        "ca": options.ca_file,
        "certificate": options.cert_file,
        "key": options.key_file or options.cert_file,
    }
    settings |= {f"ssl.{name}.location": str(path) for name, path in files.items() if path}
    if not options.tls_verify:
        settings["enable.ssl.certificate.verification"] = False
        settings["ssl.endpoint.identification.algorithm"] = "none"
    return settings | passed_through(options)


def passed_through(options: KafkaClientOptions) -> dict[str, str]:
    """An environment variable's name cannot hold dots."""
    return {name.lower().replace("_", "."): str(value) for name, value in options.client.items()}


def make_client(kind: Callable[[dict[str, Any]], Any], settings: dict[str, Any]) -> Any:
    """Blocks until it has its first OAuth token. Raises `Lost`."""
    try:
        if "oauth_cb" in settings:  # the client would wait for ten seconds, and not say what it raised
            settings["oauth_cb"]("")
        return kind(settings)
    except Exception as error:
        raise Lost(describe(error)) from None


def check_settings(kind: Callable[[dict[str, Any]], Any], settings: dict[str, Any]) -> None:
    """Has librdkafka judge them, with no server to connect to and no token to fetch."""
    unused = {"bootstrap.servers": "", "metadata.broker.list": ""}
    if settings.get("sasl.mechanism") == "OAUTHBEARER":
        unused |= {"security.protocol": "plaintext", "sasl.mechanism": "PLAIN"}
    try:
        kind({name: value for name, value in (settings | unused).items() if name != "oauth_cb"}).close()
    except KafkaException as error:
        raise ValueError(f"client: {error.args[0].str()}") from None


def _login(user: str, password: str, options: KafkaClientOptions) -> dict[str, Any]:
    ways = [way for way in (options.oauth_token_url, options.oauth_token, options.oauth_callback) if way]
    if options.sasl_mechanism != "OAUTHBEARER":
        if ways or options.oauth_scope:
            raise ValueError('the oauth_ settings need sasl_mechanism = "OAUTHBEARER"')
        login = {"sasl.mechanism": options.sasl_mechanism, "sasl.username": user, "sasl.password": password}
        return login if user else {}
    if len(ways) != 1:
        raise ValueError("OAUTHBEARER needs one of oauth_token_url, oauth_token and oauth_callback")
    if not options.oauth_token_url:
        return {"sasl.mechanism": "OAUTHBEARER", "oauth_cb": partial(_token, _token_maker(options))}
    split_url(options.oauth_token_url, "https://login.example/token")
    if not (user and password):
        raise ValueError(
            "oauth_token_url needs the client's id and secret as the address's user and password"
        )
    oidc = {
        "method": "oidc",
        "token.endpoint.url": options.oauth_token_url,
        "client.id": user,
        "client.secret": password,
        "scope": options.oauth_scope,
    }
    return {"sasl.mechanism": "OAUTHBEARER"} | {f"sasl.oauthbearer.{k}": v for k, v in oidc.items() if v}


def _token_maker(options: KafkaClientOptions) -> Callable[[], Any]:
    if not options.oauth_callback:  # its true expiry is the broker's to judge
        return lambda: (str(current(options.oauth_token)).strip(), time.time() + TOKEN_IS_READ_EVERY)
    try:
        found: Callable[[], Any] = resolve_name(options.oauth_callback)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"oauth_callback must name a function, as MODULE:NAME: {error}") from None
    return found


def _token(make: Callable[[], Any], _: object) -> tuple[str, float]:
    token, expires_at = make()
    register_secret(token)
    # Amazon MSK's signer gives milliseconds.
    return token, float(expires_at / 1000 if expires_at > 1e11 else expires_at)
