"""Whether the host is live and ready, and the small HTTP server that says so."""

import asyncio
import contextlib
import json
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus
from typing import Protocol

from pool.checks import Check, Probe, run_checks
from pool.errors import StartError, describe
from pool.lifetime import Event
from pool.options import HostOptions
from pool.parent.child import Child
from pool.parent.roster import Roster
from pool.service import BackgroundService

log = logging.getLogger("pool")

_LONGEST_REQUEST = 16_384
_MOST_CONNECTIONS = 128
_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class HostState(Protocol):
    """What the supervisor shows of itself."""

    roster: Roster
    ready: Event
    stopping: Event
    turned_at: float
    services_loop: asyncio.AbstractEventLoop

    async def app_metrics(self) -> str: ...


class Health:
    """Injectable in supervisor services, which may add checks and pages. Those run on their loop."""

    def __init__(self, supervisor: HostState, checks: Sequence[Check]) -> None:
        self._supervisor = supervisor
        self._checks = checks
        self._probes: dict[str, dict[str, Probe]] = {"live": {}, "ready": {}}
        self._pages: dict[str, tuple[str, Callable[[], Awaitable[str]]]] = {}

    def add_check(self, tag: str, name: str, check: Probe) -> None:
        self._probes.setdefault(tag, {})[name] = check

    def add_page(
        self, path: str, render: Callable[[], Awaitable[str]], content_type: str = "text/plain; charset=utf-8"
    ) -> None:
        self._pages[path] = content_type, render

    async def report(self, tag: str) -> dict[str, bool]:
        """Each check with this tag, and whether it passes. Any event loop may await it."""
        if tag not in self._tags():  # an empty report would pass for a healthy one
            raise ValueError(f"No health check has the tag {tag!r}. Use one of: {', '.join(self._tags())}.")
        loop = self._supervisor.services_loop
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._report(tag), loop))

    def _tags(self) -> list[str]:
        return sorted({*self._probes, *(tag for check in self._checks for tag in check.tags)})

    async def _report(self, tag: str) -> dict[str, bool]:
        roster = self._supervisor.roster
        results = {"live": self._live, "ready": self._ready}.get(tag, dict)()
        timeout = roster.options.health.timeout
        tagged = [check for check in self._checks if tag in check.tags]
        asked = [
            self._ask(child, tag, names, timeout)
            for child in roster.children
            if child.state == "running" and not child.spare
            if (names := [check.name for check in tagged if check.per in child.identity.per])
        ]
        for answer in await asyncio.gather(run_checks(self._probes.get(tag, {}), timeout), *asked):
            results |= {name: passed and results.get(name, True) for name, passed in answer.items()}
        # A check whose process is not running has not passed; but a start or a drain is not death.
        return results if tag == "live" else dict.fromkeys((check.name for check in tagged), False) | results

    async def _ask(self, child: Child, tag: str, names: list[str], timeout: float) -> dict[str, bool]:
        try:
            answer = asyncio.wrap_future(child.ask(f"health/{tag}"))
            return dict(await asyncio.wait_for(answer, timeout + 0.5))
        except TimeoutError:
            return dict.fromkeys(names, False)

    def _live(self) -> dict[str, bool]:
        roster = self._supervisor.roster
        turning = time.monotonic() - self._supervisor.turned_at < roster.options.longest_pause
        # Once a stuck child's successor runs, restarting the whole host would mend nothing.
        stalled = any(
            any(child.state == "stuck" or child.blocked for child in children)
            and not any(child.state == "running" and not child.blocked for child in children)
            for children in map(roster.at, roster.places())
        )
        return {"supervisor": turning, "progress": not stalled}

    def _ready(self) -> dict[str, bool]:
        supervisor = self._supervisor
        serving = supervisor.ready.is_set() and not supervisor.stopping.is_set()
        return {
            "host": serving and all(supervisor.roster.running(per) for per, _ in supervisor.roster.places())
        }

    async def _respond(self, path: str) -> tuple[HTTPStatus, str, str]:
        if path == "/metrics":
            content_type, own = self._pages.get(path, (_METRICS_TYPE, None))
            text = (await own()).rstrip("\n") + "\n" if own else ""
            return HTTPStatus.OK, content_type, text + await self._supervisor.app_metrics()
        if path in self._pages:
            content_type, render = self._pages[path]
            return HTTPStatus.OK, content_type, await render()
        tag = path.removeprefix("/health/")
        if tag == path or tag not in self._tags():
            return HTTPStatus.NOT_FOUND, "text/plain", "Try /health/live or /health/ready.\n"
        checks = await self._report(tag)
        healthy = all(checks.values())
        body = json.dumps({"healthy": healthy, "checks": checks}) + "\n"
        return HTTPStatus.OK if healthy else HTTPStatus.SERVICE_UNAVAILABLE, "application/json", body


class HealthServer(BackgroundService):
    """The first supervisor service, so it answers through all of start-up and drain."""

    def __init__(self, health: Health, options: HostOptions) -> None:
        self._health = health
        self._options = options.health
        self._connections: dict[asyncio.StreamWriter, None] = {}

    async def start(self) -> None:
        address, port = self._options.address, self._options.port
        both = not address and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
        try:
            listener = socket.create_server((address, port), family=family, dualstack_ipv6=both)
        except OSError as error:
            raise StartError(f"health.port {port} cannot be opened: {error.strerror}.") from None
        self._server = await asyncio.start_server(self._serve, sock=listener, limit=_LONGEST_REQUEST)
        port = listener.getsockname()[1]
        log.info("Health checks are on port %d", port, extra={"event": "health.listening", "port": port})

    async def stop(self) -> None:
        self._server.close()
        for writer in list(self._connections):
            writer.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._connections) >= _MOST_CONNECTIONS:  # idle callers must not lock out a probe
            oldest = next(iter(self._connections))
            del self._connections[oldest]
            oldest.transport.abort()
        self._connections[writer] = None
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            try:
                async with asyncio.timeout(self._options.timeout + 5):
                    writer.write(await self._reply(reader))
                    await writer.drain()
            finally:
                self._connections.pop(writer, None)

    async def _reply(self, reader: asyncio.StreamReader) -> bytes:
        try:
            method, target, _ = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split(" ", 2)
        except (ValueError, asyncio.LimitOverrunError):
            return _response(HTTPStatus.BAD_REQUEST)
        if method not in ("GET", "HEAD"):
            return _response(HTTPStatus.METHOD_NOT_ALLOWED)
        path = target.partition("?")[0].rstrip("/")
        try:
            return _response(*await self._health._respond(path), head=method == "HEAD")
        except Exception as error:
            log.warning("The page %s failed: %s", path, describe(error), extra={"event": "health.failed"})
            return _response(HTTPStatus.INTERNAL_SERVER_ERROR)


def _response(
    status: HTTPStatus, content_type: str = "text/plain", text: str = "", head: bool = False
) -> bytes:
    body = text.encode()
    headers = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {content_type}\r\nAllow: GET, HEAD\r\n"
        f"Content-Length: {len(body)}\r\nCache-Control: no-store\r\nConnection: close\r\n\r\n"
    )
    return headers.encode() + (b"" if head else body)
