"""What the promises allow, told only what producers, destinations and operators can see."""

from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import NamedTuple


class Draft(NamedTuple):
    topic: str
    key: str | None = None
    priority: int = 0
    tenant: str | None = None
    expiring: bool = False


@dataclass(eq=False)
class Sent:
    number: int
    draft: Draft
    after: list["Sent"] = field(repr=False)
    """Enqueued before it, on the same key."""
    only_route: str | None = None
    committed: bool = False
    owed_to: set[str] = field(default_factory=set)
    """The routes that matched it when it was committed. Routes that come later may get it too."""
    expired: bool = False
    cancelled: bool = False
    vanished: bool = False
    """It was erased, or cancelled before any route had it."""


@dataclass
class Group:
    parts: list[Sent]
    then: Sent


@dataclass
class RouteModel:
    topics: list[str]
    holds: bool
    ordered: bool = True
    order_from: int = 0
    """Order is not promised across a change of the route."""
    limits: dict[str, int] = field(default_factory=dict)


class Model:
    """A *delivery* is a route's name and a message's number."""

    def __init__(self):
        self.messages = []
        self.routes = {}
        self.groups = []
        self.started = set()
        self.succeeded = set()
        self.recorded = set()
        self.ever_dead = set()
        self.dropped = set()
        self.charges = Counter()
        self.may_repeat = set()

    def takes(self, name, message):
        if message.only_route:
            return name == message.only_route
        return any(fnmatchcase(message.draft.topic, pattern) for pattern in self.routes[name].topics)

    def enqueue(self, draft, earlier_in_transaction=(), only_route=None):
        before = [m for m in self.messages if m.committed or m in earlier_in_transaction]
        after = [m for m in before if draft.key and m.draft.key == draft.key]
        self.messages.append(message := Sent(len(self.messages), draft, after, only_route))
        return message

    def commit(self, messages):
        for message in messages:
            message.committed = True
            message.owed_to = {name for name in self.routes if self.takes(name, message)}

    def start(self, name, number, attempt, *, held_when_cancelled):
        message, route, delivery = self.messages[number], self.routes[name], (name, number)
        assert message.committed, "Promise 1: a message that was not committed was delivered"
        assert self.takes(name, message), "Promise 1: a message went to a route that does not match it"
        assert delivery not in self.recorded, "Promise 5: a message was repeated after it was recorded"
        assert delivery not in self.succeeded - self.may_repeat, "Promise 5: a repeat with no crash"
        assert attempt <= self.charges[delivery] + 1, "Promise 4: an attempt was used up by no failure"
        assert delivery not in self.dropped, "Dropping: a message started after it was dropped"
        assert not message.expired, "Expiry: a message started after it had expired"
        assert not message.cancelled or held_when_cancelled or delivery in self.ever_dead, (
            "Cancelling: a message started after it was cancelled"
        )
        if delivery not in self.started and route.ordered:
            for earlier in message.after:
                if earlier.number >= route.order_from and name in earlier.owed_to:
                    assert self.is_past(name, earlier), f"Promise 3: {number} overtook {earlier.number}"
            for later in self.messages:
                if message in later.after and number >= route.order_from:
                    assert (name, later.number) not in self.started, (
                        f"Promise 3: {later.number} overtook {number}"
                    )
        self.started.add(delivery)

    def drop(self, name, number, how, allowed):
        """The database says that a message was dropped. `allowed` is what an operator is doing just now."""
        message = self.messages[number]
        reasons = {"expired": message.expired, "cancelled": message.cancelled, allowed: True}
        assert reasons.get(how), f"Promise 2: {number} was {how} for no reason"
        if name is None:
            message.vanished = True
        elif how != "retried":
            self.dropped.add((name, number))

    def is_over(self, name, message):
        delivery = name, message.number
        # A route that is catching up is not given a cancelled message, and so keeps no record of it.
        never_starts = message.vanished or (message.cancelled and delivery not in self.started)
        return never_starts or delivery in self.succeeded or delivery in self.dropped

    def is_past(self, name, message):
        """Whether the rest of its key may go on."""
        skipped = (name, message.number) in self.ever_dead and not self.routes[name].holds
        return skipped or self.is_over(name, message)

    def end_group(self, group, succeeded, failed):
        assert not group.then.committed, "Groups: `then` came twice"
        for part in group.parts:
            ended = {n for n in self.routes if self.is_over(n, part) or (n, part.number) in self.ever_dead}
            assert ended and ended >= part.owed_to, f"Groups: `then` came before {part.number} had ended"
        mishaps = {number for _, number in self.ever_dead | self.dropped}
        good = [
            part for part in group.parts if not (part.number in mishaps or part.vanished or part.cancelled)
        ]
        assert len(good) <= succeeded == len(group.parts) - failed, "Groups: the counts are wrong"
        assert succeeded <= len({n for _, n in self.succeeded} & {part.number for part in group.parts}), (
            "Groups: a part that never succeeded was counted"
        )
        self.commit([group.then])

    def check_end(self, unrouted):
        """Once every dead letter was retried and every destination has accepted all that it was given."""
        for message in filter(lambda message: message.committed, self.messages):
            reached = {name for name in self.routes if self.is_over(name, message)}
            assert reached >= message.owed_to, f"Promise 1: {message.number} was lost"
            if message.vanished or message.cancelled:
                continue
            routed = any(self.takes(name, message) for name in self.routes)
            assert bool(reached) == routed, f"Promise 2: {message.number} was not given to a later route"
            assert (message.number in unrouted) != routed, f"Promise 2: {message.number} does not wait"
        for group in self.groups:
            waits = any(part.number in unrouted or not part.committed for part in group.parts)
            assert group.then.committed or waits, "Groups: `then` never came"
