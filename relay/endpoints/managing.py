"""Adding, changing and inspecting endpoints. `relay endpoints` and the dashboard are built on this."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property, partial
from uuid import UUID, uuid4

import psycopg

from pool import Secret, mask
from relay.admin.messages import Messages
from relay.admin.session import NotFound, Progress, Row, Session, When, open_session, unreported
from relay.destinations.http import Url
from relay.destinations.webhook.requests import signing_key
from relay.endpoints.sealing import Keyring, new_secret
from relay.errors import RelayError, seconds
from relay.store.connection import one_line

Id = UUID | str
STATES = ("active", "failing", "held", "disabled")
RESEAL_STEP = 500
REPLAY_ROOM = 2000
"""A replay waits while this many messages are ahead of a new one."""


class Endpoints:
    """Each call blocks, on a connection of its own. Only those that touch a secret need `encryption_key`."""

    def __init__(self, url: str, schema: str = "relay", *, encryption_key: str | Sequence[str] = ()) -> None:
        self._open = partial(open_session, url, schema)
        self._keys = _several(encryption_key)

    def all(
        self,
        *,
        route: str | None = None,
        tenant: str | None = None,
        state: str | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[Row]:
        """Those in trouble first. Each `url` is masked, since a path is often a credential."""
        if state not in (None, *STATES):
            raise RelayError(f"state must be one of: {', '.join(STATES)}.")
        with self._open() as session, _refusals():
            rows = session.rows("endpoints_list", None, route, tenant, state, limit, offset)
        return [row | {"url": mask(row["url"])} for row in rows]

    def route(self, name: str | None = None) -> str:
        """The route that `add` would use. It refuses a name that does not deliver to endpoints."""
        with self._open() as session:
            return _route(session, name)

    def get(self, id: Id) -> Row:
        """With its whole `url`, and its recent `attempts`, newest first."""
        with self._found(id) as (session, endpoint):
            return endpoint | {"attempts": session.rows("endpoints_attempts", endpoint["id"])}

    def add(
        self,
        url: str,
        *,
        tenant: str | None = None,
        topics: str | Sequence[str] = "*",
        description: str | None = None,
        route: str | None = None,
        secret: str | None = None,
    ) -> Row:
        """Returns it with its `secret`. `route` may be left out while only one delivers to endpoints."""
        id, secret = uuid4(), _usable(secret)
        fields = _checked(url), tenant, _several(topics), description, self._keyring.seal(id, secret)
        with self._open() as session, _refusals():
            session.rows("endpoints_add", id, _route(session, route), *fields)
            return _find(session, id) | {"secret": secret}

    def update(
        self,
        id: Id,
        *,
        url: str | None = None,
        topics: str | Sequence[str] | None = None,
        description: str | None = None,
    ) -> None:
        """A new URL is tried at once, with the backlog. New topics apply to later messages."""
        fields = None if url is None else _checked(url), None if topics is None else _several(topics)
        with self._found(id) as (session, endpoint):
            session.rows("endpoints_update", endpoint["id"], *fields, description)

    def disable(self, id: Id, reason: str = "disabled on request") -> None:
        """It is given no new messages. Its backlog is kept."""
        with self._found(id) as (session, endpoint):
            session.rows("endpoints_disable", endpoint["id"], reason)

    def enable(self, id: Id) -> None:
        """Whatever its state, its dead letters and its backlog are tried now."""
        with self._found(id) as (session, endpoint):
            session.rows("endpoints_enable" if endpoint["disabled_at"] else "endpoints_retry", endpoint["id"])

    def remove(self, id: Id) -> None:
        """Deletes it, with its backlog, dead letters and copies of past messages."""
        with self._found(id) as (session, endpoint):
            session.rows("endpoints_remove", endpoint["id"])
        Messages(self._open).erase(f"endpoint:{endpoint['id']}", patience=0)

    def secret(self, id: Id) -> Secret:
        with self._found(id) as (session, endpoint):
            its_id = endpoint["id"]
            sealed = session.value("endpoints_secret", its_id, self._keyring.seal(its_id, new_secret()))
        return self._keyring.open(its_id, sealed)

    def rotate(self, id: Id, *, overlap: float | str | timedelta = "1d", secret: str | None = None) -> Secret:
        """Returns the new secret. For the `overlap`, requests are signed with the one before it too."""
        secret = _usable(secret)
        with self._found(id) as (session, endpoint):
            sealed = self._keyring.seal(endpoint["id"], secret)
            session.rows("endpoints_rotate", endpoint["id"], sealed, seconds(overlap))
        return secret

    def reencrypt(self, route: str | None = None) -> int:
        """Seals a route's secrets with the first key, so that the others can go. Returns how many."""
        total, after = 0, None
        with self._open() as session:
            route = _route(session, route)
            while True:
                with session.transaction():
                    rows = session.rows("endpoints_sealed", route, after, RESEAL_STEP)
                    if not rows:
                        return total
                    columns = [
                        [self._resealed(row["id"], row[column]) for row in rows]
                        for column in ("sealed_secret", "sealed_previous_secret")
                    ]
                    session.rows("endpoints_reseal", [row["id"] for row in rows], *columns)
                total, after = total + len(rows), rows[-1]["id"]

    def count_replay(self, id: Id, since: When, until: When | None = None) -> int:
        with self._found(id) as (session, endpoint):
            return int(session.value("endpoints_replay_count", endpoint["id"], *session.span(since, until)))

    def replay(self, id: Id, since: When, until: When | None = None, progress: Progress = unreported) -> int:
        """Sends it the retained history of its tenant and topics, behind its backlog. Returns how many."""
        total = 0
        with self._found(id) as (session, endpoint), self._open() as guard, guard.transaction():
            if endpoint["disabled_at"]:
                raise RelayError(f"That endpoint is disabled. First run: relay endpoints enable {id}")
            guard.rows("replay_hold_retention")
            route = session.route(endpoint["route"])["id"]
            after, upto = session.span(since, until)
            while after is not None:
                step = session.row("endpoints_replay_step", endpoint["id"], after, upto)
                after, total = step["at_seq"], total + step["copied"]
                progress(step["copied"])
                while after and step["copied"] and session.value("replay_is_crowded", route, REPLAY_ROOM):
                    time.sleep(0.02)
        return total

    @cached_property
    def _keyring(self) -> Keyring:
        return Keyring(self._keys)

    def _resealed(self, id: UUID, sealed: bytes | None) -> bytes | None:
        return sealed and self._keyring.seal(id, self._keyring.open(id, sealed))

    @contextmanager
    def _found(self, id: Id) -> Iterator[tuple[Session, Row]]:
        with self._open() as session, _refusals():
            yield session, _find(session, id)


def _find(session: Session, id: Id) -> Row:
    try:
        wanted = UUID(str(id).strip().removeprefix("endpoint:"))
    except ValueError:
        raise NotFound("An endpoint's id is a whole UUID. See: relay endpoints list") from None
    if rows := session.rows("endpoints_list", wanted, None, None, None, 1, 0):
        return rows[0]
    raise NotFound(f"No endpoint has the id {wanted}. See: relay endpoints list")


def _route(session: Session, given: str | None) -> str:
    names: list[str] = [row["name"] for row in session.rows("endpoints_routes")]
    if not names:
        raise RelayError('No route delivers to endpoints. Give one to = "endpoints:" and run: relay migrate')
    if given in names or (given is None and len(names) == 1):
        return given or names[0]
    raise RelayError(f"Name the route, which must be one of: {', '.join(names)}.")


@contextmanager
def _refusals() -> Iterator[None]:
    """Bad input is the caller's to mend, and must not pass for an outage."""
    try:
        yield
    except (psycopg.IntegrityError, psycopg.DataError) as error:
        rule = error.diag.constraint_name
        reason = f"the rule is that {rule.replace('_', ' ')}" if rule else one_line(error)
        raise RelayError(f"The endpoint is refused: {reason}.") from None


def _several(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def _checked(url: str) -> str:
    try:
        Url.parse(url)
    except ValueError:
        raise RelayError("An endpoint's URL must look like https://example.com/hooks") from None
    return url.strip()


def _usable(secret: str | None) -> Secret:
    if secret is None:
        return new_secret()
    try:
        signing_key(secret)
    except ValueError as error:
        raise RelayError(f"The {error}") from None
    return Secret(secret.strip())
