"""Looks messages up, follows them and erases them."""

import time
from collections.abc import Iterator
from uuid import UUID

from relay.admin.session import NotFound, Opener, Progress, Row, Session, When, message_id, unreported
from relay.admin.wording import delivery_detail

TAIL_EVERY = 0.1
ERASE_STEP = 2000
ERASE_PATIENCE = 5.0
_DELIVERY_FIELDS = "route state key seq taken_at is_copy paused attempts error died_at due_at worker behind"
_BLANK_DELIVERY = dict.fromkeys(_DELIVERY_FIELDS.split())


class Messages:
    def __init__(self, open_session: Opener) -> None:
        self._open = open_session

    def show(self, id: UUID | str) -> Row:
        """A message with its contents, and under `deliveries` what became of it on each route."""
        wanted = message_id(id)
        with self._open() as session:
            _summarise(session)
            with session.transaction(one_snapshot=True):
                seqs = session.value("log_seqs_of", wanted)
                found = session.rows("story_message", wanted, min(seqs, default=None))
                if not found:
                    raise NotFound(
                        f"No message has the id {wanted}. It is past retention, was erased or dropped as a "
                        "duplicate, or its transaction has not committed."
                    )
                deliveries = [
                    each for entry in reversed(_entries(session, seqs)) for each in entry["deliveries"]
                ]
                deliveries += session.rows("story_elsewhere", wanted, seqs)
        deliveries.sort(key=lambda each: (each["route"] or "", each["seq"] is None, each["seq"]))
        deliveries = [_BLANK_DELIVERY | each for each in deliveries]
        return found[0] | {"deliveries": [each | {"detail": delivery_detail(each)} for each in deliveries]}

    def search(
        self,
        *,
        topic: str | None = None,
        key: str | None = None,
        since: When | None = None,
        until: When | None = None,
        cursor: int | None = None,
        limit: int = 50,
    ) -> Row:
        """The newest `messages` that match. Unless its `cursor` is None, pass that back for older ones."""
        with self._open() as session:
            if topic is not None and key is None:
                _summarise(session)
            after, upto = session.span(since, until)
            upto = upto if cursor is None else min(upto, cursor)
            with session.transaction(one_snapshot=True):
                found = session.row("log_search", key, *session.patterns(topic), after, upto, limit)
                return {"messages": _entries(session, found["seqs"]), "cursor": found["reached"]}

    def tail(
        self,
        *,
        route: str | None = None,
        topic: str | None = None,
        key: str | None = None,
        since: When | None = None,
    ) -> Iterator[Row]:
        """Messages as they are taken in, from now or from `since`, without end."""
        with self._open() as session:
            matching = [None if route is None else session.route(route)["id"], *session.patterns(topic), key]
            start, newest = session.span(since, None)
            after = newest if since is None else start
            while True:
                if (upto := session.value("tail_end", after)) is None:
                    time.sleep(TAIL_EVERY)
                else:
                    yield from session.rows("tail_between", after, upto, *matching)
                    after = upto

    def count_key(self, key: str) -> int:
        """How many messages and copies `erase` would delete."""
        with self._open() as session:
            return sum(session.row("erase_count", key).values())

    def erase(self, key: str, progress: Progress = unreported, *, patience: float = ERASE_PATIENCE) -> int:
        """Deletes a key's messages, delivered or not, from the outbox, the log and the dead letters.

        It waits `patience` seconds for workers to settle what they have claimed. Returns how many it deleted.
        """
        total, clean_passes, force_at = 0, 0, time.monotonic() + patience
        with self._open() as session:
            # The second pass finds what a retry or a new route moved back to the outbox during the first.
            while clean_passes < 2:
                erased, busy = _erase_once(session, key, progress, force=time.monotonic() >= force_at)
                total += erased
                if busy:
                    time.sleep(0.1)
                else:
                    clean_passes += 1
        return total


def _erase_once(session: Session, key: str, progress: Progress, *, force: bool) -> tuple[int, int]:
    erased = busy = 0

    def note(count: int) -> None:
        nonlocal erased
        erased += count
        progress(count)

    note(session.value("erase_outbox", key))
    step: Row = {"at_seq": 0}
    while step["at_seq"] is not None:
        step = session.row("erase_step", key, ERASE_STEP, force, step["at_seq"])
        note(step["erased"])
        busy += step["busy"]
    note(session.value("erase_dead", key))
    note(session.value("erase_refused", key))
    return erased, busy


def _summarise(session: Session) -> None:
    """Hosts keep the summary. What they have not got to costs little more to summarise than to read."""
    while session.value("log_summarise_now"):
        pass


def _entries(session: Session, seqs: list[int]) -> list[Row]:
    entries: dict[int, Row] = {
        row["seq"]: row | {"deliveries": []} for row in session.rows("log_entries", seqs)
    }
    for delivery in session.rows("log_deliveries", seqs):
        entries[delivery["seq"]]["deliveries"].append(delivery)
    for seq, entry in entries.items():
        if entry.pop("unrouted"):
            unrouted = {"state": "unrouted", "seq": seq, "taken_at": entry["taken_at"]}
            entry["deliveries"].append(_BLANK_DELIVERY | unrouted)
    return list(entries.values())
