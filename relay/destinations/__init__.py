"""Finds the destination for a route's `to`, importing only that one."""

from pkgutil import resolve_name

from relay.destination import Destination

BUILT_IN = {
    "http": "relay.destinations.webhook:Webhook",
    "https": "relay.destinations.webhook:Webhook",
    "stdout": "relay.destinations.stdout:Stdout",
}


def find(to: str) -> type[Destination]:
    scheme = to.partition(":")[0].lower()
    if scheme not in BUILT_IN:
        raise ValueError(f"to must start with one of: {', '.join(f'{name}:' for name in BUILT_IN)}")
    found: type[Destination] = resolve_name(BUILT_IN[scheme])
    return found
