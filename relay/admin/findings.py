"""What a status says is wrong: plain functions of plain values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from relay.admin.session import Row
from relay.admin.wording import activity, age, counted, in_hand, timestamp

MAX_AGE = 300.0
Level = Literal["problem", "note"]


@dataclass(frozen=True)
class Finding:
    check: str
    """A stable name, for scripts."""
    level: Level
    cause: str
    fix: str
    route: str | None = None


def in_status(status: Row, *, max_age: float = MAX_AGE, max_dead: int = 0) -> list[Finding]:
    """Causes come before their effects."""
    has_host = any(worker["state"] != "stale" for worker in status["workers"])
    found = [*(Finding(**fault) for fault in status["storage"]), *map(reported, status["reported"])]
    # More workers would not help with a backlog that has one of those for its cause.
    slow_fix = "Mend the problems above first." if found else None
    found += _in_hosts(status, has_host, max_age, slow_fix)
    found += _in_workers(status)
    found += map(_in_source, (source for source in status["sources"].values() if source["cause"]))
    for name, route in status["routes"].items():
        found += _in_route(name, route, has_host, max_age, max_dead, slow_fix)
    if status["unrouted"]:
        cause = f"No route matches {counted(status['unrouted'], 'message')}."
        fix = "Add a route for their topics. They wait, and are delivered once it appears."
        found.append(Finding("unrouted", "problem", cause, fix))
    return found + [_overdue(each) for each in status["schedules"] if has_host and each["state"] == "overdue"]


def reported(problem: Row) -> Finding:
    """A row of the table `problem`."""
    kind, _, name = problem["subject"].partition(" ")
    where = f" on {problem['host']}" if problem["host"] else ""
    cause = f"{problem['subject']}{where}, since {timestamp(problem['since'])}: {problem['cause']}"
    route = name if kind == "route" else None
    return Finding(kind, "problem", cause[:1].upper() + cause[1:], problem["fix"], route)


def _in_hosts(status: Row, has_host: bool, max_age: float, slow_fix: str | None) -> Iterator[Finding]:
    outbox, waited = counted(status["outbox"], "message"), status["outbox_oldest_seconds"]
    if not has_host:
        cause = f"No live host: nothing is being delivered, and the outbox has {outbox}."
        yield Finding("no_live_host", "problem", cause, "Start one: relay run")
    elif waited > max_age:
        cause = f"The outbox has {outbox}, the oldest for {age(waited)}."
        fix = "If that is not falling, look for a session that has locked rows of the outbox, or add workers."
        yield Finding("outbox_behind", "problem", cause, slow_fix or fix)


def _in_workers(status: Row) -> Iterator[Finding]:
    for worker in status["workers"]:
        who = f"Worker {worker['pid']} on {worker['host']}"
        if worker["state"] == "stale":
            cause = f"{who} has had no heartbeat for {age(worker['silent_seconds'])}."
            fix = "Check that machine. Any live host frees its messages."
            yield Finding("worker_stale", "note", cause, fix)
        elif worker["state"] == "stuck":
            doing = worker["activity"]
            # A handler may block its worker for as long as its timeout allows.
            is_in_time = bool(doing) and not any(each.get("overdue", True) for each in doing.values())
            cause = f"{who} is stuck. {activity(doing)}".rstrip()
            fix = "Past its timeout, its host logs its stack and replaces it. Mend the handler named there."
            yield Finding("worker_stuck", "note" if is_in_time else "problem", cause, fix)
    if exits := status["exits"]:
        last = exits[0]
        cause = (
            f"{counted(len(exits), 'worker')} crashed or got stuck lately. The last was {last['pid']} on "
            f"{last['host']}, {age(last['seconds_ago'])} ago: {last['detail']}. In hand: {in_hand(last)}."
        )
        yield Finding("worker_exits", "note", cause, "See that host's log. The messages are tried again.")


def _in_source(source: Row) -> Finding:
    check = "source_failing" if source["state"] in ("failing", "no_host") else "refused"
    return Finding(check, "problem", source["cause"], source["fix"])


def _overdue(schedule: Row) -> Finding:
    name = schedule["name"]
    cause = f"Schedule {name} is overdue since {timestamp(schedule['next_at'])}."
    fix = f"Start a host that has it in its settings, or: relay schedules remove {name}"
    return Finding("schedule_overdue", "problem", cause, fix)


def _in_route(
    name: str, route: Row, has_host: bool, max_age: float, max_dead: int, slow_fix: str | None
) -> Iterator[Finding]:
    waiting = f"{counted(route['pending'], 'message')} pending"
    if route["oldest_seconds"]:
        waiting += f", the oldest for {age(route['oldest_seconds'])}"
    error = f" Last error: {route['last_error']}" if route["last_error"] else ""
    is_late = route["waiting_seconds"] > max_age
    level_by_age: Level = "problem" if is_late else "note"
    retry_now = f"Mend the cause, then: relay routes retry-now {name}"
    if route["paused"]:
        # A destination can pause its own route, so a pause that nobody has noticed must raise an alarm.
        cause = f"Route {name} is paused, with {waiting}.{error}"
        yield Finding("paused", level_by_age, cause, f"relay routes resume {name}", name)
    elif not route["served"]:
        if has_host:
            cause = f"No live host serves route {name}, which has {waiting}."
            fix = f"Start a host that has it in its settings, or: relay routes remove {name}"
            yield Finding("route_unserved", "problem", cause, fix, name)
    elif since := route["unreachable_since"]:
        cause = f"The destination of {name} is down since {timestamp(since)}, with {waiting}.{error}"
        fix = f"Bring it back, or correct routes.{name}.to. Delivery then resumes by itself."
        yield Finding("destination_down", "problem", cause, fix, name)
    elif route["to_customers"]:
        if is_late or route["retrying"] or route["dead"]:  # a customer's trouble is not the operator's
            dead = counted(route["dead"], "dead letter")
            cause = f"Customers' endpoints on {name} have {waiting}, and {dead}."
            yield Finding("endpoints", "note", cause, "See which: relay endpoints list", name)
    elif since := route["failing_since"]:
        cause = f"Route {name} is failing: it has delivered nothing since {timestamp(since)}, with {waiting}."
        yield Finding("route_failing", "problem", cause + error, retry_now, name)
    elif until := route["slowed_until"]:
        cause = f"Route {name} is backing off until {timestamp(until)}, with {waiting}.{error}"
        yield Finding("slowed", level_by_age, cause, f"To go on at once: relay routes resume {name}", name)
    elif route["retrying"]:
        cause = f"Route {name} has {waiting}, and {route['retrying']:,} waiting for a retry.{error}"
        yield Finding("retrying", level_by_age, cause, retry_now, name)
    elif is_late:
        rates = f"It takes in {route['rate_in']:,.1f} a second and delivers {route['rate_out']:,.1f}."
        cause = f"Route {name} is behind, with {waiting}. {rates}"
        fix = f"Raise routes.{name}.concurrency or add workers. Neither speeds up a single key."
        yield Finding("route_behind", "problem", cause, slow_fix or fix, name)
    if route["served"] and (left := route["history_left"]):
        cause = f"Route {name} is catching up, with {counted(left, 'message')} of the log yet to look at."
        yield Finding(
            "catching_up", "note", cause, "Those that it takes are not in its pending count yet.", name
        )
    if not route["to_customers"]:
        yield from _in_dead_letters(name, route, max_dead)


def _in_dead_letters(name: str, route: Row, max_dead: int) -> Iterator[Finding]:
    fix = f"See why (relay dead list --route {name} --group), then: relay dead retry --route {name}"
    cause = f"Route {name} has {counted(route['dead'], 'dead letter')}"
    level: Level = "problem" if route["dead"] > max_dead else "note"
    if route["held_keys"]:
        cause += f", with {counted(route['held_keys'], 'key')} held. A held key's later messages wait."
        yield Finding("keys_held", level, cause, fix, name)
    elif route["dead"]:
        yield Finding("dead_letters", level, f"{cause}.", fix, name)
