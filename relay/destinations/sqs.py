"""`sqs://`: an Amazon SQS queue, standard or FIFO."""

import re
from typing import Any

from relay.destinations.aws import Call, Target
from relay.destinations.aws_messaging import QueueOrTopic, errors_of, numbered

_NAME = r"[\w-]{1,80}(\.fifo)?"
_AS_IN_ITS_URL = re.compile(
    rf"sqs://(sqs\.(?P<region>[a-z0-9-]+)\.amazonaws\.com(\.cn)?/)?((?P<account>\d{{12}})/)?(?P<name>{_NAME})/?",
    re.ASCII,
)


def parse_queue(address: str) -> Target:
    if match := _AS_IN_ITS_URL.fullmatch(address):
        return Target(match["name"], match["account"], match["region"])
    if target := Target.parse(address, "sqs", "", _NAME):
        return target
    raise ValueError(
        "the address must look like sqs://orders, or be the queue's URL or ARN at AWS. "
        "For another server, set endpoint_url."
    )


def queue_url(client: Any, queue: Target) -> str:
    """Blocks, to ask SQS."""
    owner = {"QueueOwnerAWSAccountId": queue.account} if queue.account else {}
    return str(client.get_queue_url(QueueName=queue.name, **owner)["QueueUrl"])


class Sqs(QueueOrTopic):
    service, title = "sqs", "SQS"
    body_field = "MessageBody"

    def parse(self, address: str) -> Target:
        return parse_queue(address)

    def find_target(self, client: Any) -> Call:
        url = queue_url(client, self.target)
        return lambda entries: errors_of(client.send_message_batch(QueueUrl=url, Entries=numbered(entries)))
