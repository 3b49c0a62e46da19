"""Finds the destination for a route's `to`, importing only that one."""

from relay import extras
from relay.destination import Destination
from relay.destinations.addresses import scheme_of

ENTRY_POINT_GROUP = "relay.destinations"

# A class, the extra that installs its client, and its schemes.
_BUILT_IN = [
    ("webhook:Webhook", None, "http https"),
    ("stdout:Stdout", None, "stdout"),
    ("rabbitmq:RabbitMQ", "rabbitmq", "amqp amqps"),
    ("kafka:Kafka", "kafka", "kafka kafkas"),
    ("sqs:Sqs", "aws", "sqs"),
    ("sns:Sns", "aws", "sns"),
    ("kinesis:Kinesis", "aws", "kinesis"),
    ("eventbridge:EventBridge", "aws", "eventbridge"),
    ("redis:RedisStreams", "redis", "redis rediss"),
    ("nats:JetStream", "nats", "nats natss"),
    ("mqtt:Mqtt", "mqtt", "mqtt mqtts"),
]
BUILT_IN = {scheme: (path, extra) for path, extra, schemes in _BUILT_IN for scheme in schemes.split()}


def is_endpoints(to: str) -> bool:
    """That is two routes rather than one destination: see `relay/endpoints/wiring.py`."""
    return to.strip().lower().rstrip(":/") == "endpoints"


def find(to: str) -> type[Destination]:
    """Raises ValueError, whose text never quotes the address."""
    scheme = scheme_of(to)
    if scheme not in BUILT_IN:
        return _plug_in(scheme)
    path, extra = BUILT_IN[scheme]
    found: type[Destination] = extras.load(f"{__name__}.{path}", scheme, extra)
    return found


def _plug_in(scheme: str) -> type[Destination]:
    from importlib.metadata import entry_points

    installed = {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
    if scheme not in installed:
        known = ", ".join(f"{name}:" for name in sorted({*BUILT_IN, "endpoints", *installed}))
        raise ValueError(f"to must start with one of: {known}")
    entry = installed[scheme]
    try:
        found = entry.load()
    except Exception as error:
        raise ValueError(f"the plug-in for {scheme}: ({entry.value}) failed to load: {error!r}") from error
    if not (isinstance(found, type) and issubclass(found, Destination)):
        raise ValueError(f"the plug-in for {scheme}: ({entry.value}) must be a subclass of relay.Destination")
    return found
