"""What a worker holds of one route: which message may start next, and what to tell the database."""

import threading
from collections import deque
from dataclasses import dataclass, field

from relay.failures import Verdict
from relay.message import Message

BYTES_A_READ = 4 << 20


@dataclass(slots=True)
class Outcome:
    """A message that was not simply acknowledged. `sql/functions/core/settle.sql` reads these fields."""

    seq: int
    attempts: int
    crashes: int
    suspicion: int
    running: bool = False
    dead: bool = False
    delay: float = 0.0
    error: str | None = None
    ended: str | None = None
    """As cancelled or expired: the message leaves the route, without a dead letter."""
    seconds: float | None = None
    """How long the attempt took. With the next two, it is kept where `error` is given."""
    traceback: str | None = None
    fingerprint: str | None = None
    nth: int = 0


@dataclass(slots=True)
class Settlement:
    """The arguments of one settle. Sending it twice is harmless."""

    token: int
    runs: list[tuple[int, int, int, int, int, int]] = field(default_factory=list)
    """Route, lane, token, through, done and kept."""
    outcomes: list[Outcome] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class ClaimedRun:
    """A claimed run. A negative lane is one key's messages, which go one at a time."""

    lane: int
    token: int
    todo: list[Message]
    """The messages not yet started, last first."""
    crashes: int = 0
    suspicion: int = 0
    claimed_at: float = 0.0
    weight: int = 0
    """The mean size of its messages."""
    flying: int = 0
    through: int = 0
    """The last message to leave the run: a key's on being acknowledged, a range's on being started."""
    done: int = 0
    """How many have left since the last settle."""
    outcomes: tuple[Outcome, ...] = ()


class ClaimedRuns:
    def __init__(self, route: int = 0) -> None:
        self.route = route
        self.lock = threading.RLock()
        """For its users to hold, wherever a handler's thread could be one of them."""
        self.ready: deque[ClaimedRun] = deque()
        """Holds whose next message may start."""
        self.flying: dict[Message, ClaimedRun] = {}
        self.holds: dict[ClaimedRun, None] = {}
        """A set, in the order of claiming."""
        self.closed: list[ClaimedRun] = []
        """Holds with nothing left to start or to wait for."""
        self.acknowledged = 0
        self.failed = 0
        self.dead = 0

    def add(self, holds: list[ClaimedRun]) -> None:
        self.holds.update(dict.fromkeys(holds))
        for hold in holds:
            (self.ready if hold.todo else self.closed).append(hold)

    def take(self) -> Message:
        """Starts the next message. `ready` must not be empty."""
        hold = self.ready[0]
        message = hold.todo.pop()
        if hold.lane < 0:
            self.ready.popleft()
        else:
            hold.through = message.seq
            hold.done += 1
            if not hold.todo:
                self.ready.popleft()
        hold.flying += 1
        self.flying[message] = hold
        return message

    def take_batch(self, most: int, *, several_of_a_key: bool) -> list[Message]:
        batch: list[Message] = []
        while self.ready and len(batch) < most:
            hold = self.ready[0]
            batch.append(self.take())
            while several_of_a_key and hold.lane < 0 and hold.todo and len(batch) < most:
                self.ready.appendleft(hold)
                batch.append(self.take())
        return batch

    def acknowledge(self, message: Message) -> None:
        """A key's messages from one batch must be acknowledged, or failed, in their order."""
        hold = self.flying.pop(message)
        hold.flying -= 1
        self.acknowledged += 1
        if hold.lane < 0 and not hold.outcomes:
            hold.through = message.seq
            hold.done += 1
            if hold.todo and not hold.flying:
                self.ready.appendleft(hold)  # finishing a key frees it sooner than taking turns would
        if not hold.todo and not hold.flying:
            self.closed.append(hold)

    def fail(self, message: Message, verdict: Verdict) -> None:
        hold = self.flying.pop(message)
        hold.flying -= 1
        self.failed += 1
        if hold.lane >= 0 or not hold.outcomes:  # only a key's first failure counts
            self.dead += verdict.dead
            outcome = _outcome(message, hold)
            outcome.delay, outcome.dead, outcome.error = verdict.delay, verdict.dead, verdict.error
            outcome.ended = verdict.ended
            if verdict.charged:
                outcome.attempts += 1
                outcome.suspicion = 0  # it has run to an end without killing anyone
            hold.outcomes += (outcome,)
        if hold.lane < 0:
            hold.todo.clear()
        if not hold.todo and not hold.flying:
            self.closed.append(hold)

    def hand_back(self, claimed_before: float = float("inf")) -> None:
        """Gives up the messages that have not started, for whichever worker can start them."""
        stale = [hold for hold in self.holds if hold.todo and hold.claimed_at < claimed_before]
        for hold in stale:
            hold.todo.clear()
            if not hold.flying:
                self.closed.append(hold)
        if stale:
            self.ready = deque(hold for hold in self.ready if hold.todo)

    def forget(self) -> None:
        """The database has freed these runs. What is in flight goes on, and its results are dropped."""
        self.hand_back()
        self.holds.clear()

    def report(self, settlement: Settlement, *, progress: bool) -> None:
        """Adds the closed holds to `settlement`, and with `progress` what the open ones have done."""
        for hold in self.closed:
            if hold in self.holds:
                del self.holds[hold]
                self._report(settlement, hold, 0)
        self.closed = []
        if not progress:
            return
        running: dict[ClaimedRun, list[Message]] = {}
        for message, hold in self.flying.items():
            running.setdefault(hold, []).append(message)
        for hold in [hold for hold in self.holds if hold.done]:
            if hold.lane < 0:
                self._report(settlement, hold, len(hold.todo) + hold.flying)
            elif not (
                hold.done == 1 and hold.through == hold.lane and hold.flying
            ):  # else it is alone already
                self._split(settlement, hold, running.get(hold, []))

    def _split(self, settlement: Settlement, hold: ClaimedRun, running: list[Message]) -> None:
        """Each running message of a range becomes a run of its own, so that it holds back no other."""
        for message in running:
            outcome = _outcome(message, hold)
            outcome.running = True
            hold.outcomes += (outcome,)
            single = ClaimedRun(message.seq, settlement.token, [], hold.crashes, hold.suspicion)
            single.through, single.done, single.flying = message.seq, 1, 1
            self.flying[message] = single
            self.holds[single] = None
        hold.flying = 0
        if not hold.todo:
            del self.holds[hold]
        self._report(settlement, hold, len(hold.todo))

    def _report(self, settlement: Settlement, hold: ClaimedRun, kept: int) -> None:
        settlement.runs.append((self.route, hold.lane, hold.token, hold.through, hold.done, kept))
        for outcome in hold.outcomes:
            outcome.nth = len(settlement.runs)
            settlement.outcomes.append(outcome)
        hold.token, hold.done, hold.outcomes = settlement.token, 0, ()

    def all_recorded(self) -> bool:
        """Whether only the messages in flight are left to report."""
        return not any(hold.done > (hold.lane >= 0) or not hold.flying for hold in self.holds)

    def startable(self) -> int:
        """Messages that wait only for a free slot."""
        return sum([len(hold.todo) for hold in self.ready])

    def bytes_held(self) -> int:
        waiting = sum([len(hold.todo) * hold.weight for hold in self.holds])
        return waiting + sum([len(message.body) for message in self.flying])


def _outcome(message: Message, hold: ClaimedRun) -> Outcome:
    # Only a run's first message can have a past, and each crash was also an attempt.
    attempts = message.attempt - 1
    return Outcome(message.seq, attempts, hold.crashes if attempts else 0, hold.suspicion)
