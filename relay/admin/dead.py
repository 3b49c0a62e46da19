"""Finds, retries and discards dead letters."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from uuid import UUID

from relay.admin.session import NotFound, Opener, Progress, Row, Session, When, message_id, unreported
from relay.errors import RelayError

PAGE = 500


@dataclass(frozen=True)
class Which:
    """Dead letters that meet all of these. With none given, every one."""

    ids: Sequence[UUID | str] | None = None
    route: str | None = None
    topic: str | None = None
    """A shell-style pattern, for the topic or the name of a Django task."""
    key: str | None = None
    error: str | None = None
    """Part of the error, in any letter case."""
    since: When | None = None
    until: When | None = None
    fingerprint: str | None = None
    """That of one of `groups`."""
    seq: int | None = None
    """With `route`, exactly one letter. An id can have several: one for each endpoint or replay."""


EVERY = Which()


class DeadLetters:
    def __init__(self, open_session: Opener) -> None:
        self._open = open_session

    def count(self, which: Which = EVERY) -> int:
        with self._open() as session:
            return int(session.value("dead_count", *_filter(session, which)))

    def find(self, which: Which = EVERY, *, contents: bool = False) -> Iterator[Row]:
        """By route, oldest first. `contents` adds `headers`, `payload` (JSON text),
        `payload_bytes` and `failures`, the latest failed attempts."""
        with self._open() as session:
            for page in _pages(session, _filter(session, which)):
                for letter in _with_contents(session, page) if contents else page:
                    yield {name: value for name, value in letter.items() if name != "route_id"}

    def page(self, which: Which = EVERY, *, after: str | None = None, limit: int = 50) -> Row:
        """Some `letters`, in the order of `find`. Unless `next` is None, pass it as `after` for more."""
        if not (place := re.fullmatch(r"([0-9]{1,9}):([0-9]{1,18})", after or "0:0")):
            raise RelayError("after must be the value of next from the page before.")
        with self._open() as session:
            found = session.rows("dead_page", *_filter(session, which), *map(int, place.groups()), limit + 1)
        places = [f"{letter.pop('route_id')}:{letter['seq']}" for letter in found]
        return {"letters": found[:limit], "next": places[limit - 1] if len(found) > limit else None}

    def groups(self, which: Which = EVERY, *, offset: int = 0, limit: int | None = None) -> list[Row]:
        """By route and by the type and place of the error, largest first. Each has a `fingerprint`."""
        with self._open() as session:
            return session.rows("dead_groups", *_filter(session, which), offset, limit)

    def as_of_now(self, which: Which) -> Which:
        """Leaves out whatever dies later, so that nobody discards more than they were shown."""
        with self._open() as session:
            return _as_of_now(session, which)

    def retry(self, which: Which, progress: Progress = unreported) -> int:
        """Sends them again, with their ids and a fresh set of attempts. Returns how many."""
        return self._resolve(which, progress, retry=True)

    def discard(self, which: Which, progress: Progress = unreported) -> int:
        """Gives them up, so that the keys they hold go on. Returns how many."""
        return self._resolve(which, progress, retry=False)

    def _resolve(self, which: Which, progress: Progress, *, retry: bool) -> int:
        total = 0
        with self._open() as session:
            # A letter that dies again meanwhile is not retried again.
            for page in _pages(session, _filter(session, _as_of_now(session, which))):
                done = session.value("dead_resolve", *_places(page), retry)
                total += done
                progress(done)
        return total


def _as_of_now(session: Session, which: Which) -> Which:
    until = min(filter(None, [session.moment(which.until), session.now()]))
    return replace(which, since=session.moment(which.since), until=until)


def _filter(session: Session, which: Which) -> list[object]:
    if isinstance(which.ids, str):
        raise RelayError("ids is a list. Write Which(ids=[id]).")
    if which.error == "":  # an unset variable in a script
        raise RelayError(
            "The error to look for is empty, which every dead letter would match. Give some text."
        )
    ids = None if which.ids is None else [message_id(given) for given in which.ids]
    if ids and (missing := session.rows("dead_missing", ids)):
        first = missing[0]["id"]
        raise NotFound(f"No dead letter has the id {first}. To see what became of it: relay show {first}")
    route = None if which.route is None else session.route(which.route)["id"]
    times = session.moment(which.since), session.moment(which.until)
    topics = session.patterns(which.topic)
    return [ids, route, *topics, which.key, which.error, *times, which.fingerprint, which.seq]


def _pages(session: Session, arguments: list[object]) -> Iterator[list[Row]]:
    after = 0, 0
    while page := session.rows("dead_page", *arguments, *after, PAGE):
        after = page[-1]["route_id"], page[-1]["seq"]
        yield page


def _places(letters: list[Row]) -> tuple[list[int], list[int]]:
    return [letter["route_id"] for letter in letters], [letter["seq"] for letter in letters]


def _with_contents(session: Session, letters: list[Row]) -> Iterator[Row]:
    while letters and (found := session.rows("dead_contents", *_places(letters))):
        for contents in found:
            nth = contents.pop("nth")
            yield letters[nth - 1] | contents | {"failures": list(map(_failure, contents["failures"] or ()))}
        letters = letters[nth:]


def _failure(stored: Row) -> Row:
    fields = {name: stored.get(name) for name in ("number", "host", "seconds", "error", "traceback")}
    return fields | {"at": datetime.fromisoformat(stored["at"])}
