"""A keep-alive HTTP/1.1 client that only posts. It knows nothing of messages.

General clients spend several times more CPU on a request than all the rest of the relay does on a
message. Here llhttp (through httptools) parses, and asyncio does TCP and TLS.
"""

from relay.destinations.http.client import HttpClient
from relay.destinations.http.connection import HttpError, Reply
from relay.destinations.http.url import Origin, Url

__all__ = ["HttpClient", "HttpError", "Origin", "Reply", "Url"]
