"""The dashboard, as an ASGI app. `docs/dashboard.md` describes it."""

from pool.extras import how_to_install
from relay.errors import RelayError

try:
    from relay.dashboard.app import Dashboard
except ModuleNotFoundError as error:
    if not str(error.name).startswith("starlette"):
        raise
    raise RelayError(f"The dashboard needs its extra. {how_to_install('dashboard')}") from None

__all__ = ["Dashboard"]
