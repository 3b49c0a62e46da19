"""`sns://`: an Amazon SNS topic, standard or FIFO."""

from typing import Any

from relay.destinations.aws import Call, Target, unless_denied
from relay.destinations.aws_messaging import QueueOrTopic, errors_of, numbered


class Sns(QueueOrTopic):
    service, title = "sns", "SNS"
    body_field = "Message"
    batch_bytes = 256 * 1024  # a topic's default limit; a larger message goes alone, for SNS to judge

    def parse(self, address: str) -> Target:
        if not (target := Target.parse(address, "sns", "", r"[\w-]{1,256}(\.fifo)?")) or not target.arn:
            raise ValueError("the address must look like sns://arn:aws:sns:eu-west-1:123456789012:orders")
        return target

    def find_target(self, client: Any) -> Call:
        arn = self.target.arn
        with unless_denied():
            client.get_topic_attributes(TopicArn=arn)
        return lambda entries: errors_of(
            client.publish_batch(TopicArn=arn, PublishBatchRequestEntries=numbered(entries))
        )
