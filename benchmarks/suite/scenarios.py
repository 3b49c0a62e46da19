"""What is measured, and what each figure is compared with."""

from dataclasses import dataclass, replace
from typing import Literal

EVERY_KEY_DIFFERENT = 10**9


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    kind: Literal["drain", "stream", "enqueue", "idle", "start"] = "drain"
    """A drain empties a backlog. A stream times each message from just before its COMMIT."""
    messages: int = 100_000
    size: int = 250
    keys: int = 0
    destination: Literal["async", "def", "webhook"] = "async"
    rate: int = 0
    burst: int = 1
    connections: int = 1
    workers: int = 2
    peers: str | None = None
    """The peers run it too, with their settings of this name."""
    against: str | None = None
    """Another scenario, whose peers are the yardstick."""
    plain: str | None = None
    """Another scenario, whose own figure is the yardstick."""

    def sized(self, scale: float) -> "Scenario":
        """A stream lasts as long at any scale."""
        return self if self.rate else replace(self, messages=round(self.messages * scale))


MAIN = [
    Scenario("drain", "Drain, async handler", peers="drain"),
    Scenario("ordered", "Ordered, 1,000 keys", keys=1000, peers="ordered"),
    Scenario("unique", "Ordered, every key different", keys=EVERY_KEY_DIFFERENT, against="drain"),
    Scenario("webhook", "Webhooks (ours signed)", destination="webhook", peers="webhook"),
    Scenario("webhook-keyed", "Webhooks, 1,000 keys", destination="webhook", keys=1000, against="webhook"),
    Scenario("plain", "Plain def handler", destination="def", plain="drain"),
    Scenario("latency", "Latency when idle", "stream", messages=200, rate=20, peers="latency"),
]  # fmt: skip
GROUPS = {"main": MAIN}
SCENARIOS = {scenario.name: scenario for group in GROUPS.values() for scenario in group}
