"""The customers' portal, as an ASGI app. `docs/portal.md` describes it."""

from relay.portal.app import Portal

__all__ = ["Portal"]
