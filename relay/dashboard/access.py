"""Who may use the dashboard, and from where."""

import hmac
import inspect
from collections.abc import Awaitable, Callable

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from relay.dashboard.site import Refused
from relay.errors import RelayError

Authorize = Callable[[Request], bool | Awaitable[bool]]
SHORTEST_TOKEN = 16


class Access:
    def __init__(self, token: str | None, authorize: Authorize | None) -> None:
        if (token is None) == (authorize is None):
            raise RelayError("The dashboard needs either token=... or authorize=..., your app's own check.")
        if token is not None and not (
            len(token) >= SHORTEST_TOKEN
            and token.isascii()
            and token.isprintable()
            and token == token.strip()
        ):
            raise RelayError(
                f"The dashboard's token must be {SHORTEST_TOKEN} or more ASCII characters, with no space at "
                "either end. Make one with: openssl rand -hex 16"
            )
        self._token = (token or "").encode()
        self._authorize = authorize

    async def check(self, request: Request) -> None:
        if self._authorize is None:
            if not hmac.compare_digest(_token_of(request).encode(), self._token):
                raise Refused("The token is missing or wrong.", 401)
            return
        answer = await run_in_threadpool(self._authorize, request)
        # Only True: a check that returns a redirect or an error page must not count as a yes.
        if (await answer if inspect.isawaitable(answer) else answer) is not True:
            raise Refused("You may not use the dashboard. Sign in to the application first.")


def _token_of(request: Request) -> str:
    """A link may carry it for the page, which holds no data, but never for the API."""
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return given
    return request.query_params.get("token", "") if request.url.path.endswith("/") else ""
