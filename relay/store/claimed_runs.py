"""What a worker holds of one route: which message may start next, and what to tell the database."""

import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from relay.failures import Verdict
from relay.message import Message

BYTES_A_READ = 4 << 20
MISSING_PAYLOAD = "Its payload is not in the table large_payload. Discard it, and enqueue it again."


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
    width: int = 0
    """Under a `max_in_flight`, how many of its messages may be in flight at once. Otherwise 0."""
    flying: int = 0
    through: int = 0
    """The last message to leave the run: a key's on being acknowledged, a range's on being started."""
    done: int = 0
    """How many have left since the last settle."""
    outcomes: tuple[Outcome, ...] = ()
    is_stale: bool = False
    """It was claimed too long ago for any more of it to start."""
    unrecorded: Sequence[int] = ()
    """Of a range with a width, the seqs that the database still has in it."""
    started_before: int = 0
    """Of such a range, its `through` when progress was last recorded."""

    @property
    def is_whole(self) -> bool:
        """False if some of a range's messages are to be handed back."""
        return bool(self.todo) or self.through == self.lane

    def stop_at_missing_payload(self) -> None:
        """Hands back the rest of a new claim. Once such a message is first, it becomes a dead letter.

        If it was erased while it was being read, the claim is void, and nothing is recorded.
        """
        missing = [nth for nth, message in enumerate(self.todo) if message.body is None]
        if not missing:
            return
        message, self.todo = self.todo[missing[-1]], self.todo[missing[-1] + 1 :]
        if not self.todo:
            outcome = _outcome(message, self)
            outcome.dead, outcome.error = True, MISSING_PAYLOAD
            self.outcomes = (outcome,)
            if self.lane >= 0:
                self.through, self.done = message.seq, 1


class ClaimedRuns:
    def __init__(self, route: int = 0) -> None:
        self.route = route
        self.lock = threading.RLock()
        """For its users to hold, wherever a handler's thread could be one of them."""
        self.ready: deque[ClaimedRun] = deque()
        """Runs whose next message may start."""
        self.flying: dict[Message, ClaimedRun] = {}
        self.runs: dict[ClaimedRun, None] = {}
        """A set, in the order of claiming."""
        self.closed: list[ClaimedRun] = []
        """Runs with nothing left to start or to wait for."""
        self.acknowledged = 0
        self.failed = 0
        self.dead = 0

    def add(self, runs: list[ClaimedRun]) -> None:
        self.runs.update(dict.fromkeys(runs))
        for run in runs:
            (self.ready if run.todo else self.closed).append(run)
            if run.width and run.lane >= 0:
                run.unrecorded = [message.seq for message in reversed(run.todo)]
        if any(run.todo[-1].priority for run in self.ready):
            self.ready = deque(sorted(self.ready, key=lambda run: -run.todo[-1].priority))

    def take(self) -> Message:
        """Starts the next message. `ready` must not be empty."""
        run = self.ready[0]
        message = run.todo.pop()
        run.flying += 1
        if run.lane < 0:
            self.ready.popleft()
        else:
            run.through = message.seq
            run.done += 1
            if not run.todo or run.flying == run.width:
                self.ready.popleft()
        self.flying[message] = run
        return message

    def take_batch(self, most: int, *, several_of_a_key: bool, now: float = 0.0) -> list[Message]:
        """It leaves out those that have expired by `now`, and so may be empty."""
        batch: list[Message] = []
        while self.ready and len(batch) < most:
            run = self.ready[0]
            if (message := self.take()).expires <= now:
                self.expire(message)
                continue
            batch.append(message)
            if several_of_a_key and run.lane < 0 and not run.width:
                while run.todo and len(batch) < most and run.todo[-1].expires > now:
                    self.ready.appendleft(run)
                    batch.append(self.take())
        return batch

    def expire(self, message: Message) -> None:
        """For a message that was taken, in place of starting it."""
        self.fail(message, Verdict(charged=False, ended="expired"))

    def acknowledge(self, message: Message) -> None:
        """A key's messages from one batch must be acknowledged, or failed, in their order."""
        if (run := self.flying.pop(message, None)) is None:
            return  # it was given up on
        run.flying -= 1
        self.acknowledged += 1
        if run.lane < 0 and not run.outcomes:
            run.through = message.seq
            run.done += 1
            if run.todo and not run.flying:
                self.ready.appendleft(run)  # finishing a key frees it sooner than taking turns would
        elif run.flying + 1 == run.width and run.todo:
            self.ready.appendleft(run)
        if not run.todo and not run.flying:
            self.closed.append(run)

    def fail(self, message: Message, verdict: Verdict) -> Outcome | None:
        """Returns what will be recorded, for the caller to add details to."""
        outcome = None
        run = self.flying.pop(message)
        run.flying -= 1
        self.failed += 1
        if run.lane >= 0 or not run.outcomes:  # only a key's first failure counts
            self.dead += verdict.dead
            outcome = _outcome(message, run)
            outcome.delay, outcome.dead, outcome.error = verdict.delay, verdict.dead, verdict.error
            outcome.ended = verdict.ended
            if verdict.charged:
                outcome.attempts += 1
                outcome.suspicion = 0  # it has run to an end without killing anyone
            run.outcomes += (outcome,)
        if run.lane < 0:
            run.todo.clear()
        elif run.flying + 1 == run.width and run.todo:
            self.ready.appendleft(run)
        if not run.todo and not run.flying:
            self.closed.append(run)
        return outcome

    def hand_back(self, claimed_before: float = float("inf")) -> None:
        """Gives up the messages that have not started, for whichever worker can start them."""
        stale = [run for run in self.runs if not run.is_stale and run.claimed_at < claimed_before]
        for run in stale:
            if run.todo and not run.flying:
                self.closed.append(run)
            run.todo.clear()
            run.is_stale = True
        if stale:
            self.ready = deque(run for run in self.ready if run.todo)

    def forget(self) -> None:
        """The database has freed these runs. What is in flight goes on, and its results are dropped."""
        self.hand_back()
        self.runs.clear()

    def report(self, settlement: Settlement, *, progress: bool) -> None:
        """Adds the closed runs to `settlement`, and with `progress` what the open ones have done."""
        for run in self.closed:
            if run in self.runs:
                del self.runs[run]
                self._report(settlement, run, 0)
        self.closed = []
        if not progress:
            return
        running: dict[ClaimedRun, list[Message]] = {}
        for message, run in self.flying.items():
            running.setdefault(run, []).append(message)
        for run in [run for run in self.runs if run.done]:
            if run.lane < 0:
                self._report(settlement, run, len(run.todo) + run.flying)
            elif run.width:
                self._report_limited(settlement, run, running.get(run, []))
            elif run.done == run.flying and run.is_whole and not run.is_stale:
                continue  # nothing has finished, and a split would make a run of each message
            elif not (run.done == 1 and run.through == run.lane and run.flying):  # else it is alone already
                self._split(settlement, run, running.get(run, []))

    def _report_limited(self, settlement: Settlement, run: ClaimedRun, running: list[Message]) -> None:
        """Records a range up to its first running message, since a split would end its claim.

        If that message is still running at the next report, and something waits for it, the range is split.
        """
        first = running[0].seq if running else run.through + 1
        done = bisect_left(run.unrecorded, first)
        is_slow, run.started_before = first <= run.started_before, run.through
        was_overtaken = run.done > done + run.flying
        has_idle_width = not run.todo and run.flying < run.width
        if run.outcomes or not run.is_whole or (is_slow and (was_overtaken or has_idle_width)):
            run.unrecorded = run.unrecorded[run.done :]
            self._split(settlement, run, running)
        elif done:
            through, run.unrecorded = run.unrecorded[done - 1], run.unrecorded[done:]
            settlement.runs.append((self.route, run.lane, run.token, through, done, len(run.unrecorded)))
            run.token, run.done = settlement.token, run.done - done

    def _split(self, settlement: Settlement, run: ClaimedRun, running: list[Message]) -> None:
        """Each running message of a range becomes a run of its own, so that it holds back no other."""
        for message in running:
            outcome = _outcome(message, run)
            outcome.running = True
            run.outcomes += (outcome,)
            single = ClaimedRun(message.seq, settlement.token, [], run.crashes, run.suspicion)
            single.through, single.done, single.flying = message.seq, 1, 1
            self.flying[message] = single
            self.runs[single] = None
        run.flying = 0
        if running and run.width and run.todo:  # they have taken its share of the limit with them
            run.todo.clear()
            self.ready = deque(other for other in self.ready if other is not run)
        if not run.todo:
            del self.runs[run]
        self._report(settlement, run, len(run.todo))

    def _report(self, settlement: Settlement, run: ClaimedRun, kept: int) -> None:
        settlement.runs.append((self.route, run.lane, run.token, run.through, run.done, kept))
        for outcome in run.outcomes:
            outcome.nth = len(settlement.runs)
            settlement.outcomes.append(outcome)
        run.token, run.done, run.outcomes = settlement.token, 0, ()

    def startable(self) -> int:
        """Messages that wait only for a free slot."""
        return sum([len(run.todo) for run in self.ready])

    def bytes_held(self) -> int:
        waiting = sum([len(run.todo) * run.weight for run in self.runs])
        return waiting + sum([len(message.body) for message in self.flying])


def _outcome(message: Message, run: ClaimedRun) -> Outcome:
    # Only a run's first message can have a past, and each crash was also an attempt.
    attempts = message.attempt - 1
    return Outcome(message.seq, attempts, run.crashes if attempts else 0, run.suspicion)
