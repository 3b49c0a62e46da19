"""The orders and repeats that the relay's promises allow, as a Hypothesis strategy."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from hypothesis import strategies as st

MOST_REPEATS = 2


@dataclass(frozen=True)
class Delivery:
    """One message, by its index, to one route. Those with the same `lane` first arrive in their order."""

    message: int
    route: str
    lane: Hashable
    may_overlap: bool = False


@dataclass(frozen=True)
class Arrival:
    delivery: Delivery
    is_repeat: bool = False
    overlaps: bool = False
    """It starts while the arrival before it is still running."""


def in_order(deliveries: Sequence[Delivery]) -> list[Arrival]:
    return [Arrival(delivery) for delivery in deliveries]


@st.composite
def histories(draw: st.DrawFn, deliveries: Sequence[Delivery]) -> list[Arrival]:
    """Shrinks towards fewer messages, each arriving once, in order and alone.

    A repeat may come at any time after the first arrival: a frozen host can finish an old attempt
    long after another has moved on.
    """
    lateness = st.tuples(st.integers(0, len(deliveries)), st.booleans())
    is_kept = {n: draw(st.integers(0, 7)) > 0 for n in dict.fromkeys(each.message for each in deliveries)}
    lane_free_at: dict[Hashable, int] = {}
    timed: list[tuple[int, Arrival]] = []
    for nth, delivery in enumerate(deliveries):
        (delay, overlaps), repeats = draw(lateness), draw(st.lists(lateness, max_size=MOST_REPEATS))
        if is_kept[delivery.message]:
            at = lane_free_at[delivery.lane] = max(nth + delay, lane_free_at.get(delivery.lane, 0))
            timed.append((at, Arrival(delivery, False, overlaps)))
            timed += [(at + gap, Arrival(delivery, True, overlaps)) for gap, overlaps in repeats]
    return [arrival for _, arrival in sorted(timed, key=lambda pair: pair[0])]


def together(history: Sequence[Arrival]) -> list[list[Arrival]]:
    """Groups the arrivals that run at once. A key's next message never starts beside the one before it."""
    groups: list[list[Arrival]] = []
    for arrival in history:
        if groups and arrival.overlaps and all(_may_run_beside(arrival, other) for other in groups[-1]):
            groups[-1].append(arrival)
        else:
            groups.append([arrival])
    return groups


def _may_run_beside(arrival: Arrival, other: Arrival) -> bool:
    mine, its = arrival.delivery, other.delivery
    is_next = mine.lane == its.lane and not (arrival.is_repeat or other.is_repeat)
    return mine.may_overlap and its.may_overlap and not is_next
