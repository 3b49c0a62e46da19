"""Serves the pages and their API."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pool.redaction import redact
from relay.admin import Admin, NotFound
from relay.admin.encoding import to_json
from relay.dashboard import api
from relay.dashboard.access import Access, Authorize, is_cross_site
from relay.errors import RelayError
from relay.store.connection import Unavailable

STATIC = Path(__file__).parent / "static"
# Not the system's table of types, which on some machines has scripts as text/plain.
MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
MOST_CONNECTIONS = 3
HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "cache-control": "no-store",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class Dashboard(Starlette):
    """Give either `token`, or `authorize`: a function of the request, plain or async, that returns True."""

    def __init__(self, admin: Admin, *, token: str | None = None, authorize: Authorize | None = None) -> None:
        self._admin = admin
        self._access = Access(token, authorize)
        # Its own few threads, so that it uses up neither the host app's nor the database's connections.
        self._threads = ThreadPoolExecutor(MOST_CONNECTIONS, "dashboard")
        self._files = {
            path.name: path.read_bytes() for path in STATIC.iterdir() if path.suffix in MEDIA_TYPES
        }
        routes = [Route("/", self._page), Route("/static/{name}", self._static)]
        for method, answers in {"GET": api.READS, "POST": api.CHANGES}.items():
            routes += [
                Route(f"/api/{path}", partial(self._call, answer), methods=[method])
                for path, answer in answers.items()
            ]
        super().__init__(routes=routes)

    async def _page(self, request: Request) -> Response:
        """The page holds no data. Without the token it is the form that asks for it."""
        if await self._access.allows(request, token_in_link=True):
            return self._file("index.html")
        return self._file("index.html", 401) if self._access.by_token else self._refusal()

    async def _static(self, request: Request) -> Response:
        name = request.path_params["name"]
        return self._file(name) if name in self._files else _error("There is no such file.", 404)

    async def _call(self, answer: api.Answer, request: Request) -> Response:
        if not await self._access.allows(request):
            return self._refusal()
        # No form can set a header, so this holds even in a browser that says nothing of where it came from.
        if is_cross_site(request) or (
            request.method == "POST" and "x-relay-dashboard" not in request.headers
        ):
            return _error("This request did not come from the dashboard's own page.", 403)
        given = {**request.query_params, **request.path_params}
        try:
            result = await asyncio.wrap_future(self._threads.submit(answer, self._admin, given))
        except RelayError as error:
            status = 404 if isinstance(error, NotFound) else 503 if isinstance(error, Unavailable) else 400
            return _error(redact(str(error)), status)
        return Response(to_json(result), headers=HEADERS, media_type="application/json")

    def _file(self, name: str, status: int = 200) -> Response:
        return Response(self._files[name], status, HEADERS, MEDIA_TYPES[Path(name).suffix])

    def _refusal(self) -> Response:
        if self._access.by_token:
            return _error("The token is missing or wrong.", 401)
        return _error("You may not use the dashboard. Sign in to the application first.", 403)


def _error(text: str, status: int) -> Response:
    return Response(to_json({"error": text}), status, HEADERS, "application/json")
