"""What a status says is wrong: plain functions of plain values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from relay.admin.session import Row
from relay.admin.wording import age, counted, timestamp

MAX_AGE = 300.0


@dataclass(frozen=True)
class Finding:
    check: str
    """A stable name, for scripts."""
    level: Literal["problem", "note"]
    cause: str
    fix: str
    route: str | None = None


def in_status(status: Row, *, max_age: float = MAX_AGE, max_dead: int = 0) -> list[Finding]:
    """Causes come before their effects."""
    has_host = any(worker["state"] != "stale" for worker in status["workers"])
    found = list(_in_hosts(status, has_host, max_age))
    for name, route in status["routes"].items():
        found += _in_delivery(name, route, has_host, max_age)
        found += _in_dead_letters(name, route, max_dead)
    if status["unrouted"]:
        cause = f"No route matches {counted(status['unrouted'], 'message')}."
        fix = "Add a route for their topics. They wait, and are delivered once it appears."
        found.append(Finding("unrouted", "problem", cause, fix))
    return found


def _in_hosts(status: Row, has_host: bool, max_age: float) -> Iterator[Finding]:
    outbox, waited = counted(status["outbox"], "message"), status["outbox_oldest_seconds"]
    if not has_host:
        cause = f"No live host: nothing is being delivered, and the outbox has {outbox}."
        yield Finding("no_live_host", "problem", cause, "Start one: relay run")
    elif waited > max_age:
        cause = f"The outbox has {outbox}, the oldest for {age(waited)}."
        fix = "If that is not falling, look for a session that has locked rows of the outbox, or add workers."
        yield Finding("outbox_behind", "problem", cause, fix)
    for worker in status["workers"]:
        who = f"Worker {worker['pid']} on {worker['host']}"
        if worker["state"] == "stale":
            cause = f"{who} has had no heartbeat for {age(worker['silent_seconds'])}."
            yield Finding(
                "worker_stale", "note", cause, "Check that machine. Any live host frees its messages."
            )
        elif worker["state"] == "stuck":
            fix = "Its host logs its stack and replaces it. Mend the handler that the stack names."
            yield Finding("worker_stuck", "problem", f"{who} is stuck.", fix)


def _in_delivery(name: str, route: Row, has_host: bool, max_age: float) -> Iterator[Finding]:
    waiting = f"{counted(route['pending'], 'message')} pending"
    if route["oldest_seconds"]:
        waiting += f", the oldest for {age(route['oldest_seconds'])}"
    error = f" Last error: {route['last_error']}" if route["last_error"] else ""
    is_late = route["oldest_seconds"] > max_age
    if route["paused"]:
        # A destination can pause its own route, so a pause that nobody has noticed must raise an alarm.
        cause = f"Route {name} is paused, with {waiting}.{error}"
        yield Finding("paused", "problem" if is_late else "note", cause, f"relay routes resume {name}", name)
    elif not route["served"]:
        if has_host:
            cause = f"No live host serves route {name}, which has {waiting}."
            fix = f"Start a host that has it in its settings, or: relay routes remove {name}"
            yield Finding("route_unserved", "problem", cause, fix, name)
    elif since := route["unreachable_since"]:
        cause = f"The destination of {name} is down since {timestamp(since)}, with {waiting}.{error}"
        fix = f"Bring it back, or correct routes.{name}.to. Delivery then resumes by itself."
        yield Finding("destination_down", "problem", cause, fix, name)
    elif route["retrying"]:
        cause = f"Route {name} has {waiting}, and {route['retrying']:,} waiting for a retry.{error}"
        fix = f"Mend the cause, then: relay routes retry-now {name}"
        yield Finding("retrying", "problem" if is_late else "note", cause, fix, name)
    elif is_late:
        rates = f"It takes in {route['rate_in']:,.1f} a second and delivers {route['rate_out']:,.1f}."
        fix = f"Raise routes.{name}.concurrency or add workers. Neither speeds up a single key."
        yield Finding(
            "route_behind", "problem", f"Route {name} is behind, with {waiting}. {rates}", fix, name
        )


def _in_dead_letters(name: str, route: Row, max_dead: int) -> Iterator[Finding]:
    fix = f"See why (relay dead list --route {name} --group), then: relay dead retry --route {name}"
    cause = f"Route {name} has {counted(route['dead'], 'dead letter')}"
    level: Literal["problem", "note"] = "problem" if route["dead"] > max_dead else "note"
    if route["held_keys"]:
        cause += f", with {counted(route['held_keys'], 'key')} held. A held key's later messages wait."
        yield Finding("keys_held", level, cause, fix, name)
    elif route["dead"]:
        yield Finding("dead_letters", level, f"{cause}.", fix, name)
