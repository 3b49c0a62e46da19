"""What a worker knows of endpoints: it looks them up, and reports their health, many at a time."""

import logging
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import orjson

from relay.destinations.http import Origin
from relay.destinations.webhook import Requests
from relay.endpoints.health import Health
from relay.endpoints.link import Batcher, Link
from relay.message import Message

log = logging.getLogger("relay")

FRESH_FOR = 0.25
MOST_KNOWN = 20_000


def log_disabled(id: str, reason: str) -> None:
    text = "Endpoint %s is disabled: %s. Its backlog is kept. To go on, run: relay endpoints enable %s"
    log.warning(text, id, reason, id, extra={"event": "endpoint.disabled", "endpoint": id})


@dataclass(frozen=True, slots=True)
class Prepared:
    origin: Origin
    requests: Requests
    secrets: list[str]
    """What is masked if a reply quotes it."""


@dataclass(slots=True)
class Endpoint:
    id: str
    url: str
    sealed: list[bytes | None] = field(default_factory=list)
    """Its secret, the one before that, and its headers."""
    prepared: Prepared | None = None
    disabled: bool = False
    has_one_key: bool = False
    health: Health = field(default_factory=Health)
    unreported_hold: float = 0.0
    """A hold that the database has not taken, because an application's transaction has the row."""
    fresh_until: float = 0.0
    fresh_upto: int = 0
    """The end of the log when it was looked up."""


class Directory:
    """A change to an endpoint holds for every later message, and for its backlog within FRESH_FOR."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._known: dict[str, Endpoint] = {}
        self._look_ups = Batcher[None](self._look_up)
        self._secrets = Batcher[bytes](self._give_secrets)
        self._reports = Batcher[tuple[Endpoint, str | None, bool]](self._report)

    def if_fresh(self, id: str, copy: Message, now: float) -> Endpoint | None:
        """Only ever an enabled endpoint that is doing well."""
        found = self._known.get(id)
        if found and now < found.fresh_until and copy.seq <= found.fresh_upto and copy.attempt == 1:
            return found
        return None

    async def look_up(self, id: str) -> Endpoint | None:
        await self._look_ups.add(id, None)
        return self._known.get(id)

    async def give_secret(self, id: str, sealed: bytes) -> None:
        await self._secrets.add(id, sealed)

    async def report(self, endpoint: Endpoint, error: str | None, *, gone: bool = False) -> None:
        endpoint.fresh_until = 0.0
        endpoint.unreported_hold = endpoint.health.held_until
        await self._reports.add(f"{endpoint.id} {gone}", (endpoint, error, gone))

    def close(self) -> None:
        for batcher in self._look_ups, self._secrets, self._reports:
            batcher.close()
        self.link.close()

    async def _look_up(self, asked: dict[str, None]) -> None:
        began = monotonic()
        rows = await self.link.run("endpoints_look_up", list(asked))
        before = {id: self._known.pop(id, None) for id in asked}
        for id in list(self._known)[: MOST_KNOWN // 2] if len(self._known) > MOST_KNOWN else ():
            del self._known[id]
        for id, url, *facts in rows:
            known = before[id]
            self._known[id] = endpoint = known if known and known.url == url else Endpoint(id, url)
            _refresh(endpoint, facts, began)

    async def _give_secrets(self, sealed: dict[str, bytes]) -> None:
        await self.link.run("endpoints_first_secrets", list(sealed), [each.hex() for each in sealed.values()])

    async def _report(self, reports: dict[str, tuple[Endpoint, str | None, bool]]) -> None:
        now, holds = monotonic(), {each.id: each.unreported_hold for each, _, _ in reports.values()}
        news = [
            {"id": endpoint.id, "url": endpoint.url, "error": error, "gone": gone}
            | {"backoffs": endpoint.health.backoffs, "hold": max(holds[endpoint.id] - now, 0.0)}
            for endpoint, error, gone in reports.values()
        ]
        taken = {id for (id,) in await self.link.run("endpoints_report", orjson.dumps(news), briefly=True)}
        for endpoint, _, gone in reports.values():
            if endpoint.id in taken and endpoint.unreported_hold == holds[endpoint.id]:
                endpoint.unreported_hold = 0.0
            if endpoint.id in taken and gone:
                log_disabled(endpoint.id, "it answered 410 Gone")


def _refresh(endpoint: Endpoint, facts: list[Any], began: float) -> None:
    health = endpoint.health
    endpoint.disabled, endpoint.has_one_key, failing, backoffs, held_for, endpoint.fresh_upto, *sealed = facts
    if sealed != endpoint.sealed:
        endpoint.sealed, endpoint.prepared = sealed, None
    if endpoint.unreported_hold <= began:
        health.failing, health.backoffs = failing, backoffs
        health.strikes *= failing
    health.held_until = max(began + held_for if held_for > 0 else 0.0, endpoint.unreported_hold)
    is_well = not (endpoint.disabled or health.failing or health.held_until > began)
    endpoint.fresh_until = began + FRESH_FOR if is_well else 0.0
