"""What a worker asks the database for next: plain functions of plain values."""

from collections.abc import Sequence
from typing import NamedTuple

from relay.store.claimed_runs import BYTES_A_READ
from relay.store.claims import Ask

MOST_AHEAD = 8192
"""The most messages of a route that a worker holds beyond its free slots."""
MOST_BYTES_HELD = 18 << 20
"""By all of a worker's routes together. One message of the largest size does not use it up."""
OWN_BYTES = 1 << 20
"""A route that holds less may claim whatever the others hold, so that a slow one cannot stop it."""
MOST_AN_INTAKE = 16384
MOST_AN_INTAKE_BESIDE_WORK = 8192
"""A worker records nothing until its intake is over."""
SHORTEST_HORIZON = 0.08
MOST_ROUNDS = 8


class RouteState(NamedTuple):
    """One route, inside one worker."""

    route: int
    slots: int
    free_slots: int
    may_have_work: bool = True
    holding: bool = False
    """Whether the worker has any of its runs."""
    in_flight: int = 0
    startable: int = 0
    """Messages in hand that wait only for a free slot."""
    rate: float = 0.0
    """Messages finished in a second, of late."""
    most_ahead: int = MOST_AHEAD
    message_bytes: int = 0
    bytes_held: int = 0
    allowed: int | None = None
    """While the route is held back, how many may start now."""
    limits_tenants: bool = False


class OutboxState(NamedTuple):
    intake_size: int
    may_have_work: bool = True
    was_busy: bool = False
    """The last intake was skipped, because another worker's was under way."""
    was_just_empty: bool = False
    is_backing_off: bool = False
    """The last intake failed, and it is too soon to try again."""


class Plan(NamedTuple):
    """One exchange with the database."""

    asks: list[Ask]
    intake_size: int = 0
    patient: bool = False
    """Whether to wait for another worker's intake to end."""


def next_claim(routes: Sequence[RouteState], outbox: OutboxState, horizon: float) -> Plan | None:
    """None if there is nothing to ask for. A worker holds what it can start within `horizon` seconds."""
    holding = any(route.holding for route in routes)
    size = min(outbox.intake_size, MOST_AN_INTAKE_BESIDE_WORK if holding else MOST_AN_INTAKE)
    # With nothing else to do, a worker lines up behind the intake that is under way.
    patient = outbox.was_busy and not holding and not any(route.may_have_work for route in routes)
    intake = (outbox.may_have_work or patient) and not outbox.is_backing_off
    can_wait = holding and outbox.was_just_empty
    all_bytes = sum([route.bytes_held for route in routes])
    asks, is_starved = [], False
    for route in routes:
        if (route.may_have_work or (intake and not can_wait)) and (n := wanted(route, horizon, all_bytes)):
            asks.append(Ask(route.route, n, _spread(route, n, horizon)))
            is_starved |= not route.startable
    if intake and (is_starved or not can_wait):
        return Plan(asks, size, patient)
    return Plan(asks) if asks else None


def wanted(route: RouteState, horizon: float, all_bytes: int = 0) -> int:
    """The size of a route's next claim; 0 while at least half of what should be in hand still is."""
    if route.allowed is not None:
        return min(route.free_slots, route.allowed)
    if route.bytes_held >= OWN_BYTES and max(all_bytes, route.bytes_held) >= MOST_BYTES_HELD:
        return 0
    a_read = BYTES_A_READ // max(route.message_bytes, 1)
    ahead = min(int(route.rate * horizon), route.most_ahead, 2 * a_read)
    if route.startable >= route.free_slots + (ahead + 1) // 2:
        return 0
    return min(route.free_slots + ahead - route.startable, route.free_slots + MOST_AHEAD // 2, a_read or 1)


def _spread(route: RouteState, wanted: int, horizon: float) -> int:
    """Over how many keys. Fewer, with more of each, cost the database less, but no slot must go empty."""
    spread = max(route.slots - route.in_flight, route.slots // 2, 1)
    # A limited tenant cannot fill the slots anyway, so it gives as many rounds as will start in time.
    rounds = min(int(2 * route.rate * horizon / max(route.in_flight, MOST_ROUNDS)), MOST_ROUNDS)
    return min(spread, max(wanted // rounds, 1)) if route.limits_tenants and rounds > 1 else spread


def next_intake_size(size: int, taken: int, more: bool, seconds: float, deadline: float) -> int:
    """Follows what fits in an intake while there is more, and shrinks long before one could be late."""
    if seconds > deadline / 8:
        return max(size // 2, 64)
    return min(max(2 * taken, 1024), MOST_AN_INTAKE) if more else size


def suspects_at_once(suspicion: int) -> int:
    """How many messages a spare worker has in hand. Fewer after each death, until the cause runs alone."""
    return {2: 64, 3: 8}.get(suspicion, 1)
