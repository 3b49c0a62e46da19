"""`eventbridge://`: an Amazon EventBridge event bus."""

import time
from dataclasses import dataclass
from typing import Any

from relay.destinations.aws import (
    AwsBroker,
    AwsOptions,
    Call,
    Entry,
    Errors,
    Target,
    errors_in_order,
    unless_denied,
)
from relay.destinations.envelope import envelope
from relay.destinations.template import template
from relay.errors import Reject
from relay.message import Message

MAX_DETAIL_TYPE_LENGTH = 128
LOOK_FOR_BUS_EVERY = 1.0


@dataclass(frozen=True)
class EventBridgeOptions(AwsOptions):
    source: str = "outbox-relay"
    detail_type: str = "{topic}"
    envelope: bool = True
    """An event has no headers, so without this the payload goes alone, and must be a JSON object."""


class EventBridge(AwsBroker):
    Options = EventBridgeOptions
    service, title = "events", "EventBridge"
    batch_bytes = 256 * 1000  # what every region takes; a larger event goes alone, for EventBridge to judge

    def configure(self, address: str, options: EventBridgeOptions) -> None:
        super().configure(address, options)
        if not 0 < len(options.source) <= 256 or options.source.startswith("aws."):
            raise ValueError("source must have 1 to 256 characters, and may not start with aws.")
        self._detail_type = template("detail_type", options.detail_type)

    def parse(self, address: str) -> Target:
        if not (target := Target.parse(address, "events", "event-bus/", r"[\w.-]{1,256}")):
            raise ValueError("the address must look like eventbridge://default, or be the bus's ARN")
        return target

    def entry(self, message: Message) -> Entry:
        if not 0 < len(detail_type := self._detail_type(message)) <= MAX_DETAIL_TYPE_LENGTH:
            raise Reject(f"an event's detail_type must have 1 to {MAX_DETAIL_TYPE_LENGTH} characters")
        if not self.options.envelope and (message.binary or not message.body.lstrip().startswith(b"{")):
            raise Reject("with envelope = false, EventBridge takes only a payload that is a JSON object")
        detail = envelope(message) if self.options.envelope else message.body
        fields = {"Source": self.options.source, "DetailType": detail_type, "Detail": detail.decode()}
        size = len(detail) + len(f"{self.options.source}{detail_type}".encode())
        return Entry(size, fields | {"EventBusName": self.target.arn or self.target.name})

    def find_target(self, client: Any) -> Call:
        bus, seen_at = self.target.arn or self.target.name, 0.0

        def look_for_bus() -> None:
            """EventBridge acknowledges an event for a bus that does not exist, and drops it."""
            nonlocal seen_at
            with unless_denied():
                client.describe_event_bus(Name=bus)
            seen_at = time.monotonic()

        def put(entries: list[dict[str, Any]]) -> Errors:
            if time.monotonic() > seen_at + LOOK_FOR_BUS_EVERY:
                look_for_bus()
            return errors_in_order(client.put_events(Entries=entries)["Entries"], proof="EventId")

        look_for_bus()
        return put
