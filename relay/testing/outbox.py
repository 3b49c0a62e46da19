"""An app's outbox, as a test sees it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from fnmatch import fnmatchcase
from typing import Any, Self

import psycopg

from relay.app import App
from relay.errors import Cancelled, Pause, Reject, RelayError, Retry, SlowDown, Snooze, Unreachable, seconds
from relay.jobs.duties import groups_at_rest
from relay.message import Message
from relay.payloads import decode, encode
from relay.producer import Outgoing, enqueue_many
from relay.producer.columns import BINARY, Delay, Key, key_text
from relay.routing.routes import definitions
from relay.schedules.wiring import schedules_of
from relay.store import schema
from relay.store.connection import connect, parameters
from relay.store.sql_files import statement
from relay.testing.calling import Caller, blocking
from relay.testing.worker import Attempt, SerialWorker

MOST_OCCURRENCES = 10_000
_MOST_SHOWN = 20
_STEERING = (Retry, Reject, Pause, Unreachable, Snooze, SlowDown, Cancelled)


@dataclass(frozen=True)
class DeadLetter:
    route: str
    message: Message
    error: str


class LoneWorker(SerialWorker):
    """It has no parent, so it also does the duties that may give it more work."""

    async def _round(self, caller: Caller) -> bool:
        [has_more] = await self._database.one("testing_sweep")
        return await super()._round(caller) or has_more or not await groups_at_rest(self._database)


class Outbox:
    """Points `app` at the database at `url`, which it migrates. No host may be running on it."""

    def __init__(self, app: App, url: str) -> None:
        self.app = app
        self.url = url
        self.now = datetime.now(UTC)
        """The time as schedules see it. It stands still until `advance`; set it to start somewhere else."""
        self._point_app_here()
        self._schema = app.relay_options.schema
        self._open()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    @property
    def connection(self) -> psycopg.Connection:
        """In autocommit, for the test's own use."""
        return self._connection

    def enqueued(
        self,
        topic: str = "*",
        payload: object = ...,
        *,
        key: Key | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> list[Message]:
        """The committed messages that match, oldest first, whether delayed, waiting or delivered."""
        if payload is not ... and not isinstance(payload, BINARY):
            payload = decode(encode(payload))  # so that a model or a UUID compares as it was stored
        return [
            message
            for message in (Message(*row) for row in self._execute("testing_enqueued"))
            if fnmatchcase(message.topic, topic)
            and (payload is ... or payload == message.payload)
            and (key is None or key_text(key) == message.key)
            and (headers or {}).items() <= message.headers.items()
        ]

    def assert_enqueued(self, topic: str = "*", payload: object = ..., **more: Any) -> Message:
        """Exactly one message matches, as `enqueued` has it. Returns it."""
        __tracebackhide__ = True
        return self._expect(1, topic, payload, more)[0]

    def assert_not_enqueued(self, topic: str = "*", payload: object = ..., **more: Any) -> None:
        __tracebackhide__ = True
        self._expect(0, topic, payload, more)

    def dead_letters(self) -> list[DeadLetter]:
        rows = self._execute("testing_dead_letters")
        return [DeadLetter(route, Message(*message), error) for route, error, *message in rows]

    def run_due(self, *, send: Collection[str] = (), raise_errors: bool = True) -> list[Attempt]:
        """Delivers all that is due, and what that enqueues, one attempt at a time.

        A destination is only taken to acknowledge, unless `send` names its route. An exception other
        than the relay's own is recorded as in production, and at the end the first is raised.
        """
        advice = "Write: await outbox.arun_due()"
        return blocking(lambda: self.arun_due(send=send, raise_errors=raise_errors), advice)

    async def arun_due(self, *, send: Collection[str] = (), raise_errors: bool = True) -> list[Attempt]:
        """`run_due` on the running event loop."""
        self._point_app_here()
        send = [send] if isinstance(send, str) else send
        if unknown := set(send) - {route.name for route in self.app.routes}:
            raise RelayError(f"send names {', '.join(sorted(unknown))}, and the app has no such route.")
        attempts = await (await self._worker(send)).run()
        for attempt in attempts if raise_errors else ():
            if attempt.error and not isinstance(attempt.error, _STEERING):
                attempt.error.add_note(f"Route {attempt.route} failed on {attempt.message!r}.")
                raise attempt.error
        return attempts

    def advance(self, by: Delay) -> None:
        """Lets time pass for delays, retries, expiry, schedules and dedupe keys. It runs nothing."""
        length = by.total_seconds() if isinstance(by, timedelta) else by
        if not isinstance(length, str) and length < 0:
            raise RelayError("The clock only moves forward. Give a duration such as '5m'.")
        step = timedelta(seconds=seconds(by))
        with self.connection.transaction():
            enqueue_many(self.connection, self._occurrences(self.now + step), schema=self._schema)
            self._execute("testing_advance", f"{step.total_seconds():f} seconds")
        self.now += step

    def _open(self) -> None:
        if instead := getattr(self.app, "tested_with", None):
            raise RelayError(f"This app enqueues into its framework's database, not this one. Use {instead}.")
        with connect(self.url) as conn:
            schema.migrate(conn, self._schema)
            schema.register(conn, self._schema, definitions(self.app.routes))
        self._connection = psycopg.connect(**parameters(self.url))

    async def _worker(self, send: Collection[str]) -> SerialWorker:
        return LoneWorker(self.app, send)

    def _occurrences(self, until: datetime) -> Iterator[Outgoing]:
        """As delayed messages, so that they come due in their turn among the rest."""
        for schedule in schedules_of(self.app.setup):
            moment, count = self.now, 0
            while (moment := schedule.timing.after(moment)) <= until:
                if (count := count + 1) > MOST_OCCURRENCES:
                    raise RelayError(
                        f"{schedule.name} would occur over {MOST_OCCURRENCES:,} times. Advance less."
                    )
                message, delay = schedule.message(moment), moment - self.now
                life = (
                    None
                    if message.expires_in is None
                    else delay.total_seconds() + seconds(message.expires_in)
                )
                yield replace(message, delay=delay, expires_in=life)

    def _point_app_here(self) -> None:
        """This also builds the routes anew, so no destination keeps a connection from another loop."""
        self.app.configure(overrides={"database_url": self.url})
        self.app.check()

    def _expect(self, count: int, topic: str, payload: object, more: dict[str, Any]) -> list[Message]:
        __tracebackhide__ = True
        if len(found := self.enqueued(topic, payload, **more)) == count:
            return found
        wanted = {"topic": topic} | ({} if payload is ... else {"payload": payload}) | more
        everything = self.enqueued()
        lines = [f"  {describe(message)}" for message in (found or everything)[:_MOST_SHOWN]]
        raise AssertionError(
            f"Expected {'one' if count else 'no'} message with {wanted}, and {len(found)} of the "
            f"{len(everything)} committed match.\n" + "\n".join(lines)
        )

    def _execute(self, name: str, *arguments: object) -> list[Any]:
        with psycopg.RawCursor(self.connection) as cursor:
            cursor.execute(statement(name, self._schema), arguments or None)
            return cursor.fetchall() if cursor.description else []


def describe(message: Message) -> str:
    key = "" if message.key is None else f" key={message.key!r}"
    return f"{message.topic}{key} {message.payload!r:.200}"
