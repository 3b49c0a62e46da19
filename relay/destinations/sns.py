"""`sns://`: an Amazon SNS topic, standard or FIFO."""

import re
from collections.abc import Callable
from typing import Any

from botocore.exceptions import ClientError

from relay.destinations.aws import AwsBroker, AwsOptions
from relay.options import RouteOptions

_ADDRESS = re.compile(
    r"(?i:sns):(//)?(?P<arn>arn:[a-z-]+:sns:(?P<region>[a-z0-9-]+):\d{12}:(?P<name>[\w-]{1,256}(\.fifo)?))",
    re.ASCII,
)


class Sns(AwsBroker):
    service = "sns"
    body_field = "Message"
    batch_bytes = 256 * 1024  # a topic's default limit; a larger message goes alone, for SNS to judge

    def __init__(self, name: str, route: RouteOptions, options: AwsOptions) -> None:
        if not (match := _ADDRESS.fullmatch((route.to or "").strip())):
            raise ValueError("the address must look like sns://arn:aws:sns:eu-west-1:123456789012:orders")
        self._arn = match["arn"]
        super().__init__(name, route, options, match["name"], match["region"])

    def find_target(self, client: Any) -> Callable[[list[dict[str, Any]]], Any]:
        try:
            client.get_topic_attributes(TopicArn=self._arn)
        except ClientError as error:
            # A role that may only publish is refused here, which still shows that SNS answers.
            if error.response.get("Error", {}).get("Code") != "AuthorizationError":
                raise
        return lambda entries: client.publish_batch(TopicArn=self._arn, PublishBatchRequestEntries=entries)
