"""The dashboard, as an ASGI app. `docs/dashboard.md` describes it."""

from relay.errors import RelayError

try:
    from relay.dashboard.app import Dashboard
except ModuleNotFoundError as error:
    if not str(error.name).startswith("starlette"):
        raise
    raise RelayError("The dashboard needs its extra. Run: pip install 'outbox-relay[dashboard]'") from None

__all__ = ["Dashboard"]
