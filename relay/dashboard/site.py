"""Static pages and a JSON API, behind the guards that the dashboard and the portal share."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import orjson
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pool import redact
from relay.admin import NotFound
from relay.admin.encoding import to_json
from relay.errors import RelayError
from relay.store.connection import Unavailable

Given = Mapping[str, Any]
"""The query's parameters, then a change's JSON object, then the path's parameters."""
Answer = Callable[[Any, Given], object]
"""Takes what `admit` returned. It runs on a thread, and its result is sent as JSON."""

STATIC = Path(__file__).parent / "static"
SHARED = ("icon.svg", "live.js", "parts.js", "patch.js", "server.js", "style.css")
# Not the system's table of types, which on some machines has scripts as text/plain.
MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
MOST_CONNECTIONS = 3
LARGEST_BODY = 64 * 1024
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


class Refused(RelayError):
    def __init__(self, text: str, status: int = 403) -> None:
        super().__init__(text)
        self.status = status


class Site(Starlette):
    """Serves `index.html` and the rest of the folder `static`, with the shared scripts and styles."""

    def __init__(
        self,
        static: Path,
        reads: Mapping[str, Answer],
        changes: Mapping[str, Answer],
        admit: Callable[[Request], Awaitable[object]],
    ) -> None:
        self._admit = admit
        # Its own few threads, so that it uses up neither the host app's nor the database's connections.
        self._threads = ThreadPoolExecutor(MOST_CONNECTIONS, "dashboard")
        paths = [*(STATIC / name for name in SHARED), *static.iterdir()]
        self._files = {path.name: path.read_bytes() for path in paths if path.suffix in MEDIA_TYPES}
        routes = [Route("/", self._page), Route("/static/{name}", self._static)]
        for method, answers in {"GET": reads, "POST": changes}.items():
            routes += [
                Route(f"/api/{path}", partial(self._call, answer), methods=[method])
                for path, answer in answers.items()
            ]
        super().__init__(routes=routes, exception_handlers={RelayError: self.failure})

    async def failure(self, request: Request, error: Exception) -> Response:
        status = 404 if isinstance(error, NotFound) else 503 if isinstance(error, Unavailable) else 400
        return _json({"error": redact(str(error))}, error.status if isinstance(error, Refused) else status)

    async def _page(self, request: Request) -> Response:
        """The page holds no data. Without a token, it is the form that asks for one."""
        try:
            await self._admit(request)
        except Refused as refusal:
            if refusal.status != 401:
                raise
            return self._file("index.html", 401)
        return self._file("index.html")

    async def _static(self, request: Request) -> Response:
        if (name := request.path_params["name"]) not in self._files:
            raise NotFound("There is no such file.")
        return self._file(name)

    async def _call(self, answer: Answer, request: Request) -> Response:
        admitted = await self._admit(request)
        is_change = request.method == "POST"
        # No form can set a header, so this holds even in a browser that says nothing of where it came from.
        if _is_cross_site(request) or (is_change and "x-relay-dashboard" not in request.headers):
            raise Refused("This request did not come from this site's own page.")
        given = {**request.query_params, **(await _body(request) if is_change else {}), **request.path_params}
        return _json(await asyncio.wrap_future(self._threads.submit(answer, admitted, given)))

    def _file(self, name: str, status: int = 200) -> Response:
        return Response(self._files[name], status, HEADERS, MEDIA_TYPES[Path(name).suffix])


def _is_cross_site(request: Request) -> bool:
    """A host app's cookies go along with another site's requests, and its CORS rules may let them read."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


async def _body(request: Request) -> Given:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_BODY:
            raise Refused(f"The request is over {LARGEST_BODY // 1024} kB.", 413)
    try:
        given = orjson.loads(body or b"{}")
    except orjson.JSONDecodeError:
        given = None
    if not isinstance(given, dict):
        raise RelayError("The request's body must be a JSON object.")
    return given


def _json(value: object, status: int = 200) -> Response:
    return Response(to_json(value), status, HEADERS, "application/json")
