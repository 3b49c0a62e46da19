"""What the promises allow, told only what producers and destinations can see."""

from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase


@dataclass(eq=False)
class Sent:
    number: int
    topic: str
    key: str | None
    after: list["Sent"] = field(repr=False)
    """Enqueued before it, on the same key."""
    committed: bool = False
    owed_to: set[str] = field(default_factory=set)
    """The routes that matched it when it was committed. Routes that come later may get it too."""


@dataclass
class RouteModel:
    topics: list[str]
    holds: bool
    ordered: bool = True
    order_from: int = 0
    """Order is not promised across a change of the route."""

    def matches(self, message):
        return any(fnmatchcase(message.topic, pattern) for pattern in self.topics)


class Model:
    def __init__(self):
        self.messages = []
        self.routes = {}
        self.started = set()
        self.succeeded = set()
        self.recorded = set()
        self.ever_dead = set()
        self.discarded = set()
        self.charges = Counter()
        self.may_repeat = set()

    def enqueue(self, topic, key, earlier_in_transaction):
        before = [m for m in self.messages if m.committed or m in earlier_in_transaction]
        message = Sent(len(self.messages), topic, key, [m for m in before if key and m.key == key])
        self.messages.append(message)
        return message

    def commit(self, messages):
        for message in messages:
            message.committed = True
            message.owed_to = {name for name, route in self.routes.items() if route.matches(message)}

    def start(self, name, number, attempt):
        message, route, delivery = self.messages[number], self.routes[name], (name, number)
        assert message.committed, "Promise 1: a message that was not committed was delivered"
        assert route.matches(message), "Promise 1: a message went to a route that does not match it"
        assert delivery not in self.recorded, "Promise 5: a message was repeated after it was recorded"
        assert delivery not in self.succeeded - self.may_repeat, "Promise 5: a repeat with no crash"
        assert attempt <= self.charges[delivery] + 1, "Promise 4: an attempt was used up by no failure"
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

    def is_past(self, name, message):
        """Whether the rest of its key may go on."""
        delivery = name, message.number
        skipped = delivery in self.ever_dead and not self.routes[name].holds
        return delivery in self.succeeded or delivery in self.discarded or skipped

    def check_end(self, unrouted):
        """Once every dead letter was retried and every destination has accepted all that it was given."""
        for message in filter(lambda message: message.committed, self.messages):
            reached = {
                name for name in self.routes if (name, message.number) in self.succeeded | self.discarded
            }
            assert reached >= message.owed_to, f"Promise 1: {message.number} was lost"
            routed = any(route.matches(message) for route in self.routes.values())
            assert bool(reached) == routed, f"Promise 2: {message.number} was not given to a later route"
            assert (message.number in unrouted) != routed, f"Promise 2: {message.number} does not wait"
