"""`http://` and `https://`: one request for each message, signed as Standard Webhooks says."""

from relay.destinations.webhook.destination import Webhook, WebhookOptions
from relay.destinations.webhook.replies import failure
from relay.destinations.webhook.requests import Requests

__all__ = ["Requests", "Webhook", "WebhookOptions", "failure"]
