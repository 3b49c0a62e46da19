"""What the sources that read a broker share: their settings, and how a message gets its topic, key and id."""

from dataclasses import dataclass
from typing import Any

from relay.destinations.template import template
from relay.errors import Reject
from relay.message import Message
from relay.producer.columns import topic_text
from relay.sources.rows import as_row, derived_id, shorten_key
from relay.sources.source import Incoming, Source, SourceOptions

CONNECT_SECONDS = 10.0


@dataclass(frozen=True)
class BrokerOptions(SourceOptions):
    topic: str | None = None
    key: str = "{key}"
    dedupe: bool = True
    max_backlog: int = 100_000


class BrokerSource(Source):
    def __init__(self, name: str, address: str, options: BrokerOptions) -> None:
        super().__init__(name, address, options)
        if not 0 < options.max_backlog <= 1_000_000_000:
            raise ValueError("max_backlog must be 1 to 1,000,000,000")
        self.max_backlog = options.max_backlog
        topic = name if options.topic is None else options.topic
        self.fixed_topic = None if "{" in topic else topic_text(topic)
        self._topic, self._key = template("topic", topic), template("key", options.key)

    def row(self, message: Incoming) -> dict[str, Any]:
        identity = (message.identity or message.upstream_id) if self.options.dedupe else None
        row = as_row(message, id := derived_id(self.name, identity))
        row["dedupe_key"] = f"source:{id}" if identity else None
        # These are a relay's own words about the message, and no sender may put them in this one's mouth.
        headers = row["headers"] = {k: v for k, v in row["headers"].items() if not k.startswith("relay-")}
        as_sent = Message(row["topic"], b"", row["key"], headers, id_text=str(id))
        try:
            row["key"] = self._key(as_sent) if self.options.key else None
        except Reject:
            row["key"] = None
        try:
            row["topic"] = self._topic(as_sent)
        except Reject as error:
            row["fault"] = row["fault"] or str(error)
        return shorten_key(row)
