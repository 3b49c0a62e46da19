"""Builds the sources that the settings name."""

from dataclasses import dataclass, field

from pool import Secret, Settings, SettingsError
from relay import extras
from relay.destinations.addresses import scheme_of
from relay.routing.routes import check_name
from relay.sources.capture.mapping import KINDS as CAPTURED
from relay.sources.capture.mapping import Capture
from relay.sources.capture.tables import TableName
from relay.sources.source import Source

# A class, the extra that installs its client, and its schemes.
_BUILT_IN = [
    ("rabbitmq:RabbitMQ", "rabbitmq", "amqp amqps"),
    ("kafka:Kafka", "kafka", "kafka kafkas"),
    ("sqs:Sqs", "aws", "sqs"),
]
_BROKERS = {scheme: (path, extra) for path, extra, schemes in _BUILT_IN for scheme in schemes.split()}


@dataclass(frozen=True)
class _Address:
    from_: str = ""


@dataclass(frozen=True)
class _SecretAddress:
    from_: Secret


@dataclass(frozen=True)
class SourceList:
    """Those that are enabled."""

    brokers: list[Source] = field(default_factory=list)
    captures: list[Capture] = field(default_factory=list)


def build_sources(settings: Settings) -> SourceList:
    found = SourceList()
    for name in settings.names("sources"):
        check_name(name, "source")
        path = f"sources.{name}"
        address = settings.bind(_Address, path).from_.strip()
        scheme = scheme_of(address)
        try:
            if mapping := CAPTURED.get(scheme):
                options = settings.bind(mapping.Options, path)
                capture = Capture(name, mapping, TableName.parse(address, scheme), options)
                found.captures.extend([capture] if options.enabled else [])
                continue
            kind = _find(scheme)
            if kind.has_secret_address:
                address = settings.bind(_SecretAddress, path).from_
            options = settings.bind(kind.Options, path)
            found.brokers.extend([kind(name, address, options)] if options.enabled else [])
        except ValueError as error:
            raise SettingsError(f"{path}: {error}") from None
    return found


def _find(scheme: str) -> type[Source]:
    if scheme not in _BROKERS:
        known = ", ".join(f"{name}:" for name in [*_BROKERS, *CAPTURED])
        raise ValueError(f"from must start with one of: {known}")
    path, extra = _BROKERS[scheme]
    found: type[Source] = extras.load(f"{__package__}.{path}", scheme, extra)
    return found
