"""What a worker knows of endpoints: it looks them up, and reports their health, many at a time."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import orjson

from relay.destinations.http import Origin
from relay.destinations.webhook import Requests
from relay.endpoints.health import Health
from relay.endpoints.link import Batcher, Link
from relay.errors import Unreachable
from relay.message import Message

log = logging.getLogger("relay")

FRESH_FOR = 0.25
MOST_KNOWN = 20_000
REPORT_PAUSES = 0, 0.005, 0.02, 0.1, 0.3
LONGEST_UNREPORTED_HOLD = 5.0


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
    unreported: tuple[str | None, bool] | None = None
    """What the database has yet to be told: the latest attempt's error, and whether the endpoint is gone."""
    unreported_hold: float = 0.0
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
        self._reports = Batcher[Endpoint](self._report)

    def if_fresh(self, id: str, copy: Message, now: float) -> Endpoint | None:
        """Only ever an enabled endpoint that has its secret and is doing well."""
        found = self._known.get(id)
        if found and now < found.fresh_until and copy.seq <= found.fresh_upto and copy.attempt == 1:
            return found
        return None

    def expect(self, id: str, copy: Message) -> None:
        """Begins the look-up that the copy will need."""
        if not self.if_fresh(id, copy, monotonic() + FRESH_FOR / 2):
            self._look_ups.add_without_waiting(id, None)

    async def look_up(self, id: str, copy: Message) -> Endpoint | None:
        await self._look_ups.join(id)
        if not self.if_fresh(id, copy, monotonic()):
            await self._look_ups.add(id, None)
        return self._known.get(id)

    async def give_secret(self, id: str, sealed: bytes) -> None:
        await self._secrets.add(id, sealed)

    async def report(self, endpoint: Endpoint, error: str | None, *, gone: bool = False) -> None:
        """Another worker may have the row for a moment. An application may have it for long."""
        endpoint.fresh_until = 0.0
        endpoint.unreported_hold = endpoint.health.held_until
        endpoint.unreported = error, gone or bool(endpoint.unreported and endpoint.unreported[1])
        with suppress(Unreachable):
            for pause in REPORT_PAUSES:
                await asyncio.sleep(pause)
                await self._reports.add(endpoint.id, endpoint)
                if not endpoint.unreported:
                    return
        # The next attempt reports again. A hold that only this worker knows of, nobody could lift.
        endpoint.unreported = None
        endpoint.unreported_hold = min(endpoint.unreported_hold, monotonic() + LONGEST_UNREPORTED_HOLD)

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

    async def _report(self, endpoints: dict[str, Endpoint]) -> None:
        now, told = monotonic(), {id: each.unreported for id, each in endpoints.items() if each.unreported}
        news = [
            {"id": id, "url": endpoints[id].url, "error": error, "gone": gone}
            | {"backoffs": endpoints[id].health.backoffs, "hold": max(endpoints[id].unreported_hold - now, 0)}
            for id, (error, gone) in told.items()
        ]
        [(locked, disabled)] = await self.link.run("endpoints_report", orjson.dumps(news), briefly=True)
        for id in told.keys() - set(locked):
            if endpoints[id].unreported is told[id]:  # else there is newer news
                endpoints[id].unreported, endpoints[id].unreported_hold = None, 0.0
        for id in disabled:
            log_disabled(id, "it answered 410 Gone")


def _refresh(endpoint: Endpoint, facts: list[Any], began: float) -> None:
    health = endpoint.health
    endpoint.disabled, endpoint.has_one_key, failing, backoffs, held_for, endpoint.fresh_upto, *sealed = facts
    if sealed != endpoint.sealed:
        endpoint.sealed, endpoint.prepared = sealed, None
    if not endpoint.unreported and endpoint.unreported_hold <= began:
        health.failing, health.backoffs = failing, backoffs
        health.strikes *= failing
    health.held_until = max(began + held_for if held_for > 0 else 0.0, endpoint.unreported_hold)
    is_well = not (endpoint.disabled or endpoint.unreported or health.failing or health.held_until > began)
    endpoint.fresh_until = began + FRESH_FOR if is_well and sealed[0] else 0.0
