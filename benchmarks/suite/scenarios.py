"""What is measured, and what each figure is compared with."""

from dataclasses import dataclass, replace
from typing import Any, Literal

EVERY_KEY_DIFFERENT = 10**9
MATCHES = 3
"""Where there are many routes, each message matches this many."""
CEILING_P99_MS = 250


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    kind: Literal["drain", "stream", "enqueue", "idle", "start", "ceiling"] = "drain"
    """A drain empties a backlog. A stream times each message from just before its COMMIT.
    A ceiling is the highest rate of a stream that keeps its p99 within `CEILING_P99_MS`."""
    messages: int = 100_000
    scales: bool = True
    size: int = 250
    keys: int = 0
    zipf: bool = False
    copies: int = 1
    """A peer has no routes, so it is given each message as this many jobs."""
    column: str | None = None
    """One more of the outbox's columns in a backlog, as `NAME = SQL` over the message's number `n`."""

    # The producer.
    rate: int = 0
    burst: int = 1
    """Messages in each transaction."""
    connections: int = 1
    driver: Literal["psycopg", "asyncpg"] = "psycopg"
    insert_into: str | None = None
    """A table for a bare INSERT, in place of `enqueue`."""
    notifies: bool = False
    """Whether the plain table sends a NOTIFY for each INSERT, as other queues' tables do."""

    # The hosts.
    workers: int = 2
    hosts: int = 1
    routes: int = 1
    destination: Literal["async", "def", "webhook", "once", "once-batch"] = "async"
    handler_seconds: float = 0.0
    fail_every: int = 0
    """The first attempt fails for one message in so many."""
    settings: str = ""
    """Lines for relay.toml, where the defaults would defeat the scenario."""

    # The database.
    ballast: Literal["history", "held", "down", "future"] | None = None
    ballast_messages: int = 0
    commit_ms: int = 0
    link_ms: int = 0
    """Added to each round trip between the workers and the database."""
    old_snapshot: bool = False

    # The yardsticks.
    peers: str | None = None
    """The peers run it too, with their settings of this name."""
    against: str | None = None
    """Another scenario, whose peers are the yardstick."""
    plain: tuple[str, ...] = ()
    """Other scenarios, whose own figures are yardsticks."""
    ideal_per_second: float = 0.0

    @property
    def fan_out(self) -> int:
        return min(self.routes, MATCHES)

    @property
    def deliveries(self) -> int:
        return self.messages * self.fan_out

    def sized(self, scale: float, snapshot_seconds: int) -> "Scenario":
        messages = max(round(self.messages * scale), min(self.messages, 20)) if self.scales else self.messages
        if self.old_snapshot:
            messages = self.rate * snapshot_seconds
        return replace(self, messages=messages, ballast_messages=round(self.ballast_messages * scale))


def like(base: Scenario, name: str, title: str, **changes: Any) -> Scenario:
    """`base` with a change, compared with `base` and not with the peers."""
    return replace(replace(base, name=name, title=title, peers=None, plain=(base.name,)), **changes)


def cliff(base: Scenario, name: str, title: str, **changes: Any) -> list[Scenario]:
    """The rate under some hardship, and a fresh message's latency under the same."""
    latency = like(LATENCY, f"{name}-latency", f"{title}: latency", **changes)
    return [like(base, name, title, **changes), latency]


DRAIN = Scenario("drain", "Drain, async handler", peers="drain")
ORDERED = Scenario("ordered", "Ordered, 1,000 keys", keys=1000, peers="ordered")
WEBHOOK = Scenario("webhook", "Webhooks, ours signed", destination="webhook", peers="webhook")
LATENCY = Scenario("latency", "Latency when idle", "stream", messages=200, rate=20, peers="latency")
ENQUEUE = Scenario(
    "enqueue",
    "Enqueue, ours on psycopg",
    "enqueue",
    messages=20_000,
    connections=8,
    workers=0,
    peers="enqueue",
)
BUSY = Scenario(
    "latency-busy", "Latency at 10,000/s", "stream", rate=10_000, burst=20, connections=4, peers="busy"
)
# One connection, so that the messages are enqueued in the order of their numbers.
SNAPSHOT = replace(
    BUSY, connections=1, name="snapshot", title="An old snapshot at 5,000/s", rate=5000, old_snapshot=True
)

# One connection, as above. `rate` is where the search begins, and each step lasts `messages` / `rate`.
END_TO_END = Scenario(
    "end-to-end",
    "Producers and workers together: 2 kB, Zipf keys, two routes",
    "ceiling",
    messages=40_000,
    rate=4000,
    burst=50,
    size=2000,
    keys=10_000,
    zipf=True,
    routes=2,
    settings='retention_size = "32MB"',  # so that retention is at work within a step
    peers="end-to-end",
)

MAIN = [
    DRAIN,
    ORDERED,
    Scenario("unique", "Ordered, every key different", keys=EVERY_KEY_DIFFERENT, against="drain"),
    WEBHOOK,
    like(WEBHOOK, "webhook-keyed", "Signed webhooks, 1,000 keys", keys=1000, against="webhook", plain=()),
    like(DRAIN, "plain", "Plain def handler", destination="def"),
    LATENCY,
    BUSY,
    ENQUEUE,
    like(ENQUEUE, "enqueue-asyncpg", "Enqueue, ours on asyncpg", driver="asyncpg", against="enqueue"),
    like(ENQUEUE, "insert", "Bare INSERT into a plain table", insert_into="plain", plain=()),
    like(
        ENQUEUE, "insert-host", "Bare INSERT, host running", insert_into="relay.outbox", workers=2, plain=()
    ),
    like(ENQUEUE, "enqueue-host", "Enqueue, host running", workers=2, plain=("insert-host", "insert")),
    Scenario("idle", "An idle host", "idle", messages=0, peers="latency"),
    Scenario("start", "From the command to the first delivery", "start", messages=1),
]

_KEEP_ALL = 'retention_size = "100GB"'
_RETRY_AT_ONCE = "routes.bench.backoff = 0.01"  # or the rate would measure the last retry's wait
_MILLION = {"ballast_messages": 1_000_000}
THREE_ROUTES = like(ORDERED, "routes-3", "3 routes, 1,000 keys", routes=3, messages=50_000, plain=())
CLIFFS = [
    like(DRAIN, "backlog", "Ten times the backlog", messages=1_000_000),
    like(ORDERED, "backlog-keyed", "Ten times the backlog, 1,000 keys", messages=1_000_000),
    *cliff(
        DRAIN, "history", "Long history", ballast="history", ballast_messages=5_000_000, settings=_KEEP_ALL
    ),
    *cliff(ORDERED, "held", "A long queue behind a held key", ballast="held", **_MILLION),
    *cliff(DRAIN, "down", "A long queue for a route that is down", ballast="down", **_MILLION),
    *cliff(DRAIN, "future", "A long queue due next week", ballast="future", **_MILLION),
    *cliff(DRAIN, "routes", "50 routes, 3 for each message", routes=50),
    THREE_ROUTES,
    like(THREE_ROUTES, "routes-1000", "1,000 routes, 3 for each message, 1,000 keys", routes=1000),
    *cliff(DRAIN, "hosts", "8 workers on 2 hosts", workers=8, hosts=2),
    # A prime, so that the failures spread over the keys.
    *cliff(DRAIN, "failing", "1% of attempts fail", fail_every=101, settings=_RETRY_AT_ONCE),
    like(
        ORDERED, "failing-keyed", "1% of attempts fail, 1,000 keys", fail_every=101, settings=_RETRY_AT_ONCE
    ),
]

_SLOW = {"messages": 12_800, "handler_seconds": 0.1, "ideal_per_second": 2 * 64 / 0.1}
_MANAGED = {"commit_ms": 1, "link_ms": 2}
CROWD = like(
    ENQUEUE,
    "crowd",
    "64 producers and 1 ms commits, a plain table",
    messages=10_000,
    connections=64,
    commit_ms=1,
    insert_into="plain",
    plain=(),
)
CONDITIONS = [
    CROWD,
    like(CROWD, "crowd-notify", "The same, with a NOTIFY each", notifies=True),
    like(CROWD, "crowd-host", "The same, into the outbox of a host", insert_into="relay.outbox", workers=2),
    like(ORDERED, "keys-10k", "Ordered, 10,000 keys", keys=10_000),
    like(ORDERED, "keys-30k", "Ordered, 30,000 keys", keys=30_000),
    like(DRAIN, "20b", "20-byte payloads", size=20, peers="payload"),
    like(ORDERED, "zipf", "Ordered, Zipf over 10,000 keys", keys=10_000, zipf=True),
    like(DRAIN, "2kb", "2 kB payloads", size=2000, messages=50_000, peers="payload", plain=()),
    like(DRAIN, "10kb", "10 kB payloads", size=10_000, messages=20_000, peers="payload", plain=()),
    like(DRAIN, "1mb", "1 MB payloads", size=1_000_000, messages=300, peers="payload", plain=()),
    like(DRAIN, "slow-commits", "1 ms commits", commit_ms=1, peers="drain"),
    like(DRAIN, "slow-link", "A 2 ms link", link_ms=2, peers="drain"),
    like(DRAIN, "managed", "1 ms commits and a 2 ms link", peers="drain", **_MANAGED),
    like(ORDERED, "managed-keyed", "1 ms commits and a 2 ms link, 1,000 keys", peers="ordered", **_MANAGED),
    like(LATENCY, "managed-latency", "1 ms commits and a 2 ms link: latency", peers="latency", **_MANAGED),
    like(DRAIN, "slow", "A destination that takes 100 ms", plain=(), **_SLOW),
    like(ORDERED, "slow-keyed", "A destination that takes 100 ms, 1,000 keys", plain=(), **_SLOW),
    Scenario(
        "jobs",
        "Eight one-second jobs on four workers",
        messages=8,
        scales=False,
        workers=4,
        handler_seconds=1,
        settings="routes.bench.concurrency = 1",
        ideal_per_second=4,
    ),
]

FEATURES = [
    like(DRAIN, "priorities", "Ten priorities", column="priority = n % 10"),
    like(DRAIN, "tenants", "1,000 tenants", column="headers = jsonb_build_object('tenant', 't' || n % 1000)"),
    like(DRAIN, "dedupe", "A dedupe key on each", column="dedupe_key = 'order-' || n"),
    like(DRAIN, "tracked", "Tracked jobs", messages=50_000, settings="routes.bench.track = true"),
    like(DRAIN, "in-flight", "At most 100 in flight", settings="routes.bench.max_in_flight = 100"),
    *(
        like(DRAIN, f"limit-{limit}", f"A rate limit of {limit:,} a second", messages=4 * limit, plain=(),
             ideal_per_second=limit, settings=f'routes.bench.rate_limit = "{limit}/s"')
        for limit in (5000, 20_000)
    ),
    like(DRAIN, "once", "Exactly once, one INSERT each", messages=10_000, destination="once"),
    like(DRAIN, "once-batch", "Exactly once, 500 to a transaction", destination="once-batch"),
]  # fmt: skip

SNAPSHOTS = [
    SNAPSHOT,
    like(
        SNAPSHOT, "snapshot-keyed", f"{SNAPSHOT.title}, 1,000 keys", keys=1000, peers="busy-keyed", plain=()
    ),
]

GROUPS = {
    "main": MAIN,
    "together": [END_TO_END],
    "features": FEATURES,
    "cliffs": CLIFFS,
    "conditions": CONDITIONS,
    "snapshots": SNAPSHOTS,
}
SCENARIOS = {scenario.name: scenario for group in GROUPS.values() for scenario in group}
