"""The orders and repeats that the relay's promises allow, as a Hypothesis strategy."""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from hypothesis import strategies as st

MOST_REPEATS = 2
MOST_SAVES = 4


@dataclass(frozen=True)
class Delivery:
    """One message, by its index, to one route. Those with the same `lane` first arrive in their order."""

    message: int
    route: str
    lane: Hashable
    may_overlap: bool = False
    may_be_lost: bool = False
    """It may expire, or be cancelled, before it starts."""
    may_hand_over: bool = False
    """Its handler has a job, so a drain may end an attempt at a `save`."""
    is_then: bool = False
    """It follows all the others, whose group it ends."""


@dataclass(frozen=True)
class Arrival:
    delivery: Delivery
    is_repeat: bool = False
    overlaps: bool = False
    """It starts while the arrival before it is still running."""
    is_lost: bool = False
    stops_at_save: int = 0
    """Which of the first attempt's saves ends it. 0 for none."""


def in_order(deliveries: Sequence[Delivery], lost: Collection[Delivery] = ()) -> list[Arrival]:
    return [Arrival(delivery, is_lost=delivery in lost) for delivery in deliveries]


@st.composite
def histories(draw: st.DrawFn, deliveries: Sequence[Delivery]) -> list[Arrival]:
    """Shrinks towards fewer messages, each arriving once, in order and alone.

    A repeat may come at any time after the first arrival: a frozen host can finish an old attempt
    long after another has moved on. Priorities need no rule of their own: any order is tried, except
    one that reorders a key.
    """
    lateness = st.tuples(st.integers(0, len(deliveries)), st.booleans())
    is_kept = {n: draw(st.integers(0, 7)) > 0 for n in dict.fromkeys(each.message for each in deliveries)}
    lane_free_at: dict[Hashable, int] = {}
    timed: list[tuple[int, Arrival]] = []
    for nth, delivery in enumerate(deliveries):
        (delay, overlaps), repeats = draw(lateness), draw(st.lists(lateness, max_size=MOST_REPEATS))
        is_lost = delivery.may_be_lost and draw(st.booleans())
        stops_at_save = draw(st.integers(0, MOST_SAVES)) if delivery.may_hand_over else 0
        if is_kept[delivery.message]:
            at = max(nth + delay, lane_free_at.get(delivery.lane, 0))
            at = lane_free_at[delivery.lane] = max([at, *lane_free_at.values()]) if delivery.is_then else at
            timed.append((at, Arrival(delivery, False, overlaps, is_lost, stops_at_save)))
            timed += [
                (at + gap, Arrival(delivery, True, overlaps)) for gap, overlaps in repeats if not is_lost
            ]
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
    is_next = (mine.lane == its.lane or mine.is_then != its.is_then) and not (
        arrival.is_repeat or other.is_repeat
    )
    return mine.may_overlap and its.may_overlap and not is_next
