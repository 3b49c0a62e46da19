"""The page /metrics, in Prometheus' text format. A scrape reads memory alone, never the database."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping

from pool import Workers
from relay.telemetry.backlog import BacklogCounter, Count, RouteState
from relay.telemetry.counters import OUTCOMES, Activity, Counters
from relay.telemetry.meter import BOUNDS, DELIVERY, HANDLING, HISTOGRAM_WIDTH
from relay.telemetry.troubles import Troubles

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_WORKER_STATES = ("starting", "running", "draining", "stuck")
_COUNTERS = {
    "delivered": ("delivered_total", "Messages that this host has delivered."),
    "failed": ("failed_attempts_total", "Attempts that have failed on this host."),
    "dead": ("dead_total", "Messages that failed their last attempt on this host."),
}
_HISTOGRAMS = {
    HANDLING: ("attempt_seconds", "Time that each attempt on this host took. A batch counts once."),
    DELIVERY: ("delivery_seconds", "Time from the enqueueing of a message to its delivery on this host."),
}
_ROUTE_GAUGES: dict[str, tuple[str, Callable[[RouteState], float]]] = {
    "pending": ("Messages that the route is owed.", lambda route: route.owed.pending),
    "due": ("Pending messages that wait for no retry or dead letter.", lambda route: route.owed.due),
    "retrying": ("Pending messages that have failed an attempt.", lambda route: route.owed.retrying),
    "held_keys": ("Keys that a dead letter holds.", lambda route: route.owed.held_keys),
    "oldest_seconds": ("Age of the oldest pending message.", lambda route: route.owed.oldest_seconds),
    "waiting_seconds": (
        "The same, but for running first attempts and snoozes.",
        lambda route: route.owed.waiting_seconds,
    ),
    "dead_letters": ("Dead letters, counted up to 10,000.", lambda route: route.dead_letters),
    "paused": ("1 while the route is paused.", lambda route: route.paused),
    "unreachable": ("1 while the destination cannot be reached.", lambda route: route.unreachable),
    "failing": ("1 while attempts fail and nothing is delivered.", lambda route: route.failing),
    "to_customers": ("1 if the route delivers to customers' endpoints.", lambda route: route.to_customers),
}
_SOURCE_GAUGES = {
    "failing": "1 while the source is stopped or has refused messages.",
    "waiting": "Messages that are still with the sender, where that is known.",
    "lag_seconds": "How far the source is behind, where that is known.",
    "refused": "Messages that the outbox would not take.",
}


class Metrics:
    def __init__(
        self,
        workers: Workers,
        counters: Counters,
        backlog: BacklogCounter,
        is_connected: Callable[[], Awaitable[bool]],
        troubles: Troubles,
    ) -> None:
        self._workers = workers
        self._counters = counters
        self._backlog = backlog
        self._is_connected = is_connected
        self._troubles = troubles

    async def render(self) -> str:
        states = Counter(worker.state for worker in self._workers.live())
        families = [
            _single("database_up", "1 while this host's heartbeats are written.", await self._is_connected()),
            _family("workers", "This host's workers.", "state", dict.fromkeys(_WORKER_STATES, 0) | states),
            _family("worker_exits_total", "This host's ended workers.", "cause", self._counters.exits),
        ]
        families += _of_troubles(self._troubles)
        if count := self._backlog.latest:
            families += [*self._of_this_host(count), *_of_the_database(count)]
        return "".join(families)

    def _of_this_host(self, count: Count) -> Iterator[str]:
        totals = self._counters.totals()
        served = {id: count.routes[id].name for id in totals if id in count.routes}
        for outcome, (name, text) in _COUNTERS.items():
            column = OUTCOMES[outcome]
            yield _family(name, text, "route", {route: totals[id][column] for id, route in served.items()})
        for start, (name, text) in _HISTOGRAMS.items():
            yield _heading(name, text, "histogram")
            for id, route in served.items():
                yield _histogram(name, route, totals[id][start : start + HISTOGRAM_WIDTH])
        workers = self._counters.activity().values()
        doing = {route: [each.get(id, Activity()) for each in workers] for id, route in served.items()}
        in_flight = {route: sum(one.in_flight for one in each) for route, each in doing.items()}
        longest = {route: max([0, *(one.oldest_seconds for one in each)]) for route, each in doing.items()}
        yield _family("in_flight", "Attempts under way on this host.", "route", in_flight)
        yield _family("in_flight_oldest_seconds", "Age of the oldest of those attempts.", "route", longest)


def _of_the_database(count: Count) -> Iterator[str]:
    for name, (text, read) in _ROUTE_GAUGES.items():
        yield _family(name, text, "route", {route.name: read(route) for route in count.routes.values()})
    yield _single("outbox", "Due messages that no worker has taken in yet.", count.outbox)
    yield _single("outbox_oldest_seconds", "Age of the oldest of those.", count.outbox_oldest_seconds)
    yield _single("unrouted", "Messages that match no route, counted up to 10,000.", count.unrouted)
    age = time.monotonic() - count.began
    yield _single("counted_ago_seconds", "Time since the backlog was counted.", age)


def _of_troubles(troubles: Troubles) -> Iterator[str]:
    yield _family("problems", "What is stopped or being dropped.", "kind", troubles.problems())
    for field, text in _SOURCE_GAUGES.items():
        values = {name: getattr(source, field) for name, source in troubles.sources.items()}
        known = {name: value for name, value in values.items() if value is not None}
        yield _family(f"source_{field}", text, "source", known)
    yield _heading("dropped_total", "Messages that ended undelivered, in the whole database.")
    for (route, how), count in troubles.dropped.items():
        yield f'relay_dropped_total{{route="{_escaped(route)}",how="{how}"}} {count}\n'


def _single(name: str, text: str, value: float) -> str:
    return f"{_heading(name, text)}relay_{name} {value:.15g}\n"


def _family(name: str, text: str, label: str, values: Mapping[str, float]) -> str:
    lines = (f'relay_{name}{{{label}="{_escaped(key)}"}} {value:.15g}\n' for key, value in values.items())
    return _heading(name, text) + "".join(lines)


def _histogram(name: str, route: str, columns: list[float]) -> str:
    *counts, seconds = columns
    label = f'route="{_escaped(route)}"'
    lines = [
        f'relay_{name}_bucket{{{label},le="{bound}"}} {count:.0f}\n'
        for bound, count in zip([*BOUNDS, "+Inf"], counts, strict=True)
    ]
    lines.append(f"relay_{name}_sum{{{label}}} {seconds:.15g}\n")
    lines.append(f"relay_{name}_count{{{label}}} {counts[-1]:.0f}\n")
    return "".join(lines)


def _heading(name: str, text: str, kind: str | None = None) -> str:
    kind = kind or ("counter" if name.endswith("_total") else "gauge")
    return f"# HELP relay_{name} {text}\n# TYPE relay_{name} {kind}\n"


def _escaped(value: str) -> str:
    return value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
