"""What a handler sees of its own job."""

import asyncio
import secrets
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from relay.errors import Cancelled, Interrupted, InvalidMessage, Reject
from relay.message import Message
from relay.payloads import decode, encode

if TYPE_CHECKING:
    from collections.abc import Callable

    from relay.jobs.link import Link
    from relay.store.database import Row

MAX_RECORD = 1024 * 1024
"""The most bytes of JSON in a checkpoint, and in a result."""

current: ContextVar["Job"] = ContextVar("relay_job")


@dataclass(frozen=True, slots=True)
class Place:
    """What the jobs of one route share."""

    route: str
    link: "Link"
    is_draining: "Callable[[], bool]"
    in_transaction: bool


class Job:
    """Ask for it in a handler's parameters, and the route is tracked."""

    __slots__ = ("_checkpoint", "_message", "_place", "_saver", "_token")

    def __init__(self, message: Message, place: Place) -> None:
        self._message = message
        self._place = place
        self._checkpoint: Any = ...  # not read yet
        self._saver: int | None = None  # the attempt that had last saved when this one began
        self._token = 0

    @property
    def checkpoint(self) -> Any:
        """What this or an earlier attempt last saved, or None."""
        if self._checkpoint is ...:
            rows = self._place.link.submit("jobs_read", self._place.route, [self._message.seq]).result()
            self._resume(*(rows[0][1:] if rows else ()))
        return self._checkpoint

    def save(self, checkpoint: object = ..., *, progress: float | None = None) -> None:
        """Commits a checkpoint, which is any JSON value, or a progress from 0 to 1, or both.

        It raises to end the attempt if the job was cancelled, or if another worker is to go on with it.
        """
        body = self._checked(checkpoint, progress)
        self._saved(body, self._write(body, progress).result())

    async def asave(self, checkpoint: object = ..., *, progress: float | None = None) -> None:
        """`save` in an async handler."""
        body = self._checked(checkpoint, progress)
        # Not cut short, since that would close the connection that other jobs share.
        self._saved(body, await asyncio.shield(asyncio.wrap_future(self._write(body, progress))))

    def _resume(self, checkpoint: bytes | None = None, saver: int | None = None) -> None:
        self._checkpoint, self._saver = checkpoint and decode(checkpoint), saver

    def _checked(self, checkpoint: object, progress: float | None) -> bytes | None:
        """These faults would come again in every attempt, so they make a dead letter at once."""
        if progress is not None and not (isinstance(progress, int | float) and 0 <= progress <= 1):
            raise Reject(f"A job's progress must be a number from 0 to 1, not {progress!r:.60}.")
        if checkpoint is ...:
            return None
        if self._place.in_transaction:
            raise Reject(
                "A checkpoint would outlive the handler's transaction, whose work an early end rolls back. "
                "Save only the progress, or do not ask for the transaction."
            )
        try:
            return as_record(checkpoint)
        except InvalidMessage as error:
            raise Reject(f"The checkpoint was not saved. {error}") from None

    def _write(self, body: bytes | None, progress: float | None) -> "Future[list[Row]]":
        _ = self.checkpoint  # learns who saved last
        self._token = self._token or secrets.randbits(62) + 1
        share = None if progress is None else float(progress)
        saved = self._message.seq, self._saver, self._token, body, share
        return self._place.link.submit("jobs_save", self._place.route, *saved)

    def _saved(self, body: bytes | None, rows: "list[Row]") -> None:
        [(answer,)] = rows
        if body is not None:
            self._checkpoint = decode(body)
        if answer == "cancelled":
            raise Cancelled("The job was cancelled.")
        if answer == "overtaken":
            raise Interrupted("Another attempt has gone on with the job.")
        if self._place.is_draining() and not self._place.in_transaction:
            raise Interrupted("The worker is stopping. Another goes on from the checkpoint.")


def as_record(value: object) -> bytes:
    """Raises InvalidMessage."""
    body = encode(value)
    if len(body) > MAX_RECORD:
        raise InvalidMessage(f"It is {len(body):,} bytes of JSON, and the limit is 1 MB. Give a reference.")
    return body
