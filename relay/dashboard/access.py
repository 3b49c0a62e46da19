"""Who may use the dashboard, and from where."""

import hmac
import inspect
from collections.abc import Awaitable, Callable

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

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
        self.by_token = token is not None
        self._token = (token or "").encode()
        self._authorize = authorize

    async def allows(self, request: Request, *, token_in_link: bool = False) -> bool:
        if self._authorize is not None:
            answer = await run_in_threadpool(self._authorize, request)
            # Only True: a check that returns a redirect or an error page must not count as a yes.
            return (await answer if inspect.isawaitable(answer) else answer) is True
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            given = request.query_params.get("token", "") if token_in_link else ""
        return hmac.compare_digest(given.encode(), self._token)


def is_cross_site(request: Request) -> bool:
    """A host app's cookies go along with another site's requests, and its CORS rules may let them read."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
