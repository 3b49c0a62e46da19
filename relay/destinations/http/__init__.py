"""A keep-alive HTTP/1.1 client. It knows nothing of messages.

llhttp (through httptools) and `http.client` parse, `idna` spells names, aiohappyeyeballs dials, `urllib`
picks the proxy, and asyncio does TCP and TLS. `benchmarks/libcurl.py` shows what libcurl would cost instead.
"""

from relay.destinations.http.client import HttpClient
from relay.destinations.http.connection import HttpError
from relay.destinations.http.proxy import Proxy
from relay.destinations.http.reply import Reply
from relay.destinations.http.url import Origin, Url

__all__ = ["HttpClient", "HttpError", "Origin", "Proxy", "Reply", "Url"]
