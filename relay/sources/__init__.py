"""Sources put outside messages into the outbox. `docs/sources.md` describes them.

`source.py` is what each kind implements, and `reader.py` drives it.
"""

from pool import Secret, Settings, SettingsError
from pool.redaction import register
from relay import extras
from relay.routing.routes import check_name
from relay.sources.source import Source

# A class, the extra that installs its client, and its schemes.
_BUILT_IN = [
    ("rabbitmq:RabbitMQ", "rabbitmq", "amqp amqps"),
    ("kafka:Kafka", "kafka", "kafka kafkas"),
    ("sqs:Sqs", "aws", "sqs"),
    ("table:Table", None, "table"),
]
_KINDS = {scheme: (path, extra) for path, extra, schemes in _BUILT_IN for scheme in schemes.split()}


def build_sources(settings: Settings) -> list[Source]:
    sources = []
    for name in settings.names("sources"):
        check_name(name, "source")
        path = f"sources.{name}"
        address = str(settings.get(f"{path}.from") or "").strip()  # a keyword cannot name a field
        try:
            kind = _find(address)
            if kind.has_secret_address:
                register(address := Secret(address))
            options = settings.bind(kind.Options, path)
            sources += [kind(name, address, options)] if options.enabled else []
        except ValueError as error:
            raise SettingsError(f"{path}: {error}") from None
    return sources


def _find(address: str) -> type[Source]:
    scheme = address.partition(":")[0].lower()
    if scheme not in _KINDS:
        raise ValueError(f"from must start with one of: {', '.join(f'{name}:' for name in _KINDS)}")
    path, extra = _KINDS[scheme]
    found: type[Source] = extras.load(f"{__name__}.{path}", scheme, extra)
    return found
