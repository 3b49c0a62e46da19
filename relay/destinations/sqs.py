"""`sqs://`: an Amazon SQS queue, standard or FIFO."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from relay.destinations.aws import MAX_BYTES, AwsBroker, AwsOptions
from relay.options import RouteOptions

_ADDRESS = re.compile(
    r"(?i:sqs)://(sqs\.(?P<region>[a-z0-9-]+)\.amazonaws\.com(\.cn)?/)?((?P<account>\d{12})/)?"
    r"(?P<name>[\w-]{1,80}(\.fifo)?)/?",
    re.ASCII,
)


class Queue(NamedTuple):
    name: str
    account: str | None
    region: str | None

    @classmethod
    def parse(cls, address: str | None) -> Self:
        if not (match := _ADDRESS.fullmatch((address or "").strip())):
            raise ValueError(
                "the address must look like sqs://orders or sqs://sqs.eu-west-1.amazonaws.com/123456789012/orders."
                " For another server, set endpoint_url."
            )
        return cls(match["name"], match["account"], match["region"])

    def url(self, client: Any) -> str:
        """Blocks, to ask SQS."""
        owner = {"QueueOwnerAWSAccountId": self.account} if self.account else {}
        return str(client.get_queue_url(QueueName=self.name, **owner)["QueueUrl"])


class Sqs(AwsBroker):
    service = "sqs"
    body_field = "MessageBody"
    batch_bytes = MAX_BYTES

    def __init__(self, name: str, route: RouteOptions, options: AwsOptions) -> None:
        self._queue = Queue.parse(route.to)
        super().__init__(name, route, options, self._queue.name, self._queue.region)

    def find_target(self, client: Any) -> Callable[[list[dict[str, Any]]], Any]:
        url = self._queue.url(client)
        return lambda entries: client.send_message_batch(QueueUrl=url, Entries=entries)
