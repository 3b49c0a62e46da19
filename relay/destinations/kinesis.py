"""`kinesis://`: an Amazon Kinesis data stream."""

from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from relay.destinations.aws import AwsBroker, AwsOptions, Call, Entry, Target, errors_in_order, unless_denied
from relay.destinations.envelope import envelope
from relay.message import Message

MAX_KEY_LENGTH = 256


@dataclass(frozen=True)
class KinesisOptions(AwsOptions):
    envelope: bool = True
    """A record has no headers, so without this the payload goes alone."""


class Kinesis(AwsBroker):
    Options = KinesisOptions
    service, title = "kinesis", "Kinesis"
    batch_size = 125
    concurrency = 1000
    max_bytes = (
        10 * 1024 * 1024
    )  # the most that a stream can be set to take; its own limit is for it to judge

    def parse(self, address: str) -> Target:
        if not (target := Target.parse(address, "kinesis", "stream/", r"[\w.-]{1,128}")):
            raise ValueError("the address must look like kinesis://orders, or be the stream's ARN")
        return target

    def entry(self, message: Message) -> Entry:
        data = envelope(message) if self.options.envelope else message.body
        key = message.key or message.id_text
        if len(key.encode("utf-16-le")) > 2 * MAX_KEY_LENGTH:
            key = sha256(key.encode()).hexdigest()
        return Entry(len(data) + len(key.encode()), {"Data": data, "PartitionKey": key})

    def find_target(self, client: Any) -> Call:
        stream = {"StreamARN": self.target.arn} if self.target.arn else {"StreamName": self.target.name}
        with unless_denied():
            client.describe_stream_summary(**stream)
        return lambda records: errors_in_order(
            client.put_records(Records=records, **stream)["Records"], proof="SequenceNumber"
        )
