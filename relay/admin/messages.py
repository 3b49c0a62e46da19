"""Looks messages up, follows them and erases them."""

import re
import time
from collections.abc import Iterator
from uuid import UUID

from relay.admin import stories
from relay.admin.session import NotFound, Opener, Progress, Row, Session, When, message_id, unreported
from relay.errors import RelayError

TAIL_EVERY = 0.1
ERASE_STEP = 2000
ERASE_PATIENCE = 5.0
SHORT_ID = re.compile(r"(?P<head>[0-9a-f]{8})(?:(?:…|\.{2,3})(?P<tail>[0-9a-f]{0,12}))?")


class Messages:
    def __init__(self, open_session: Opener) -> None:
        self._open = open_session

    def show(self, id: UUID | str) -> Row:
        """A message with its contents, and under `deliveries` what became of it on each route.

        `id` may be short, as lists show it: its first eight digits, and perhaps "…" and its last few.
        """
        with self._open() as session:
            _summarise(session)
            with session.transaction(one_snapshot=True):
                return stories.tell(session, _whole_id(session, id))

    def cancel(self, id: UUID | str) -> bool:
        """Whether it was still delayed, waiting or running."""
        with self._open() as session:
            return bool(session.value("story_cancel", _whole_id(session, id)))

    def whole_id(self, id: UUID | str) -> UUID:
        """Of the one message that a short id stands for."""
        with self._open() as session:
            return _whole_id(session, id)

    def search(
        self,
        *,
        topic: str | None = None,
        key: str | None = None,
        since: When | None = None,
        until: When | None = None,
        cursor: int | None = None,
        outbox_cursor: int | None = None,
        limit: int = 50,
    ) -> Row:
        """The newest `messages` that match: up to `limit` from the outbox, and as many from the log.

        Pass back either of the result's `outbox_cursor` and `cursor`, unless it is None, for older ones.
        """
        with self._open() as session:
            if topic is not None and key is None:
                _summarise(session)
            matching = key, *session.patterns(topic)
            times = session.moment(since), session.moment(until)
            after, upto = session.span(*times)
            found: Row = {"messages": [], "outbox_cursor": None, "cursor": None}
            with session.transaction(one_snapshot=True):
                if cursor is None:
                    rows = session.rows("outbox_search", *matching, *times, outbox_cursor, limit + 1)
                    found["outbox_cursor"] = rows[limit - 1]["position"] if len(rows) > limit else None
                    found["messages"] += map(stories.outbox_entry, rows[:limit])
                if outbox_cursor is None:
                    upto = upto if cursor is None else min(upto, cursor)
                    seqs, found["cursor"] = session.row("log_search", *matching, after, upto, limit).values()
                    found["messages"] += stories.listed(session, seqs)
            return found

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

    note(session.value("erase_thens", key))
    note(session.value("erase_outbox", key))
    step: Row = {"at_seq": 0}
    while step["at_seq"] is not None:
        step = session.row("erase_step", key, ERASE_STEP, force, step["at_seq"])
        note(step["erased"])
        busy += step["busy"]
    note(session.value("erase_dead", key))
    note(session.value("erase_refused", key))
    session.rows("erase_records", key)
    return erased, busy


def _summarise(session: Session) -> None:
    """Hosts keep the summary. What they have not got to costs little more to summarise than to read."""
    while session.value("log_summarise_now"):
        pass


def _whole_id(session: Session, given: UUID | str) -> UUID:
    if not (short := SHORT_ID.fullmatch(str(given).strip().lower())):
        return message_id(given)
    ids: list[UUID] = [row["id"] for row in session.rows("log_ids_like", short["head"], short["tail"] or "")]
    if not ids:
        raise NotFound(f"No message has an id like {short[0]}. It may be past retention.")
    if len(ids) > 1:
        raise RelayError(f"Several ids are like {short[0]}. Give a whole one: {', '.join(map(str, ids))}")
    return ids[0]
