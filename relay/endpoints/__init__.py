"""Customers' webhooks: a route with `to = "endpoints:"` delivers to URLs that are added at run time.

`fan_out` copies each message for the endpoints that want it, and `delivery` posts the copies.
"""

from relay.endpoints.managing import Endpoints

__all__ = ["Endpoints"]
