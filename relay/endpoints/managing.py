"""Adding, changing and inspecting endpoints. The commands, the dashboard and the portal use this."""

import copy
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Self, TypedDict, Unpack
from uuid import UUID, uuid4

import psycopg

from pool import Secret, mask
from relay.admin.session import NotFound, Progress, Row, Session, When, message_id, open_session, unreported
from relay.endpoints import fields
from relay.endpoints.sealing import Keyring, new_secret
from relay.errors import RelayError, seconds
from relay.store.connection import one_line

Id = UUID | str
STATES = ("active", "failing", "held", "disabled")
REPLAY_ROOM = 2000
"""A replay waits while this many messages are ahead of a new one."""
TEND_STEP = 1000
TEND_SECONDS = 2.0
"""How long a call works on what follows from its change. A host does the rest."""


class Changes(TypedDict, total=False):
    """None leaves a field as it is. A limit of 0 stands for the default."""

    topics: str | Sequence[str] | None
    description: str | None
    headers: Mapping[str, str | None] | None
    """All of its headers. A value of None keeps the stored one."""
    max_in_flight: int | None
    rate_limit: str | float | None
    serial: bool | None


class Endpoints:
    """Each call blocks, on a connection of its own. Only secrets and headers need `encryption_key`."""

    def __init__(self, url: str, schema: str = "relay", *, encryption_key: str | Sequence[str] = ()) -> None:
        self._open = partial(open_session, url, schema)
        self._keys = fields.keys_in(encryption_key)
        self._tenant: str | None = None

    def for_tenant(self, tenant: str) -> Self:
        """The same calls, for one tenant. To them, no other tenant's endpoint exists."""
        if not isinstance(tenant, str) or not tenant:
            raise RelayError("A tenant must be text that is not empty.")
        view = copy.copy(self)
        view._tenant = self._own(tenant)
        return view

    def all(
        self,
        *,
        route: str | None = None,
        tenant: str | None = None,
        state: str | None = None,
        search: str | None = None,
        limit: int | None = None,
        offset: int = 0,
    ) -> list[Row]:
        """Those in trouble first. Outside a tenant's view each `url` is masked: it may be a credential."""
        if state not in (None, *STATES):
            raise RelayError(f"state must be one of: {', '.join(STATES)}.")
        with self._open() as session:
            rows = session.rows(
                "endpoints_list", None, route, self._own(tenant), state, search, limit, offset
            )
        return rows if self._tenant else [row | {"url": mask(row["url"])} for row in rows]

    def route(self, name: str | None = None) -> str:
        """The route that `add` would use. It refuses a name that does not deliver to endpoints."""
        with self._open() as session:
            return str(_route(session, name)["name"])

    def topics(self, route: str | None = None) -> list[str]:
        """The route's patterns: all that an endpoint can be sent."""
        with self._open() as session:
            return list(_route(session, route)["topics"])

    def get(self, id: Id) -> Row:
        """With its whole `url`, its last 20 `attempts`, and the first 50 messages that are `stuck`."""
        with self._found(id) as (session, found):
            return _described(session, found["id"]) | {
                "attempts": session.rows("endpoints_attempts", found["id"], None, None, False, 20),
                "stuck": session.rows("endpoints_stuck", found["id"], found["route"], 50),
            }

    def attempts(
        self,
        id: Id,
        *,
        message: Id | None = None,
        failed: bool = False,
        before: When | None = None,
        limit: int = 100,
    ) -> list[Row]:
        """Newest first. For the next page, give the last one's `at` as `before`."""
        with self._found(id) as (session, found):
            filters = session.moment(before), None if message is None else message_id(message), failed
            return session.rows("endpoints_attempts", found["id"], *filters, limit)

    def add(
        self,
        url: str,
        *,
        tenant: str | None = None,
        route: str | None = None,
        secret: str | None = None,
        **changes: Unpack[Changes],
    ) -> Row:
        """Returns it with its `secret`. `route` may be left out while only one delivers to endpoints."""
        id, tenant, secret = uuid4(), self._own(tenant), fields.checked_secret(secret)
        with self._open() as session, _refusals():
            its_route = _route(session, route)
            columns = self._columns(id, its_route, None, url, changes)
            first = columns["url"], tenant, bool(changes.get("serial")), self._keyring.seal(id, secret)
            with session.transaction():
                session.rows("endpoints_add", id, its_route["name"], *first)
                session.rows("endpoints_update", id, json.dumps(columns))
                return _described(session, id) | {"secret": secret}

    def update(self, id: Id, *, url: str | None = None, **changes: Unpack[Changes]) -> None:
        """A new URL is tried at once, with the backlog. New topics apply to later messages."""
        with self._found(id) as (session, found):
            route = _route(session, found["route"])
            columns = self._columns(found["id"], route, found["sealed_headers"], url, changes)
            session.rows("endpoints_update", found["id"], json.dumps(columns))
            _tend(session, found["id"])

    def disable(self, id: Id, reason: str = "disabled on request") -> None:
        """It is sent nothing more. Its backlog is kept, and what passes it by is noted."""
        with self._found(id) as (session, found):
            session.rows("endpoints_disable", found["id"], reason)

    def enable(self, id: Id, *, recover: bool = True) -> None:
        """Whatever its state, its dead letters and its backlog are tried now, and then what passed it by."""
        with self._found(id) as (session, found):
            with session.transaction():
                session.rows("endpoints_enable", found["id"])
                if not recover:
                    session.rows("endpoints_forgo_missed", found["id"])
            _tend(session, found["id"])

    def remove(self, id: Id) -> None:
        """Deletes it, with its backlog, dead letters and attempts."""
        with self._found(id) as (session, found):
            session.rows("endpoints_remove", found["id"])
            _tend(session, found["id"])

    def test(self, id: Id) -> UUID:
        """Has a worker send it one `relay.test` event, whatever its state. Returns that message's id."""
        with self._found(id) as (session, found):
            return UUID(str(session.value("endpoints_test", found["id"])))

    def resend(self, id: Id, message: Id) -> None:
        """Tries a dead or failing message now, or sends a retained one again."""
        self._steer(id, message, resend=True)

    def skip(self, id: Id, message: Id) -> None:
        """Gives up on a dead or pending message, so that the next of its key can go."""
        if self._steer(id, message, resend=False) == "sent":
            raise RelayError("That message is neither pending nor dead, so there is nothing to skip.")

    def secret(self, id: Id) -> Secret:
        with self._found(id) as (session, found):
            sealed = session.value(
                "endpoints_secret", found["id"], self._keyring.seal(found["id"], new_secret())
            )
        return self._keyring.open(found["id"], sealed)

    def rotate(self, id: Id, *, overlap: float | str | timedelta = "1d", secret: str | None = None) -> Secret:
        """Returns the new secret. For the `overlap`, requests are signed with the one before it too."""
        secret = fields.checked_secret(secret)
        with self._found(id) as (session, found):
            session.rows(
                "endpoints_rotate", found["id"], self._keyring.seal(found["id"], secret), seconds(overlap)
            )
        return secret

    def reencrypt(self, route: str | None = None) -> int:
        """Seals a route's secrets and headers with the first key. Returns for how many endpoints."""
        if self._tenant:
            raise RelayError("reencrypt is for all tenants at once, so a tenant's view cannot do it.")
        total, after, keyring = 0, UUID(int=0), self._keyring
        with self._open() as session:
            route = _route(session, route)["name"]
            while True:
                with session.transaction():
                    if not (rows := session.rows("endpoints_next_sealed", route, after)):
                        return total
                    after, *secrets, headers = rows[0].values()
                    secrets = [each and keyring.seal(after, keyring.open(after, each)) for each in secrets]
                    headers = keyring.seal_headers(after, keyring.open_headers(after, headers))
                    session.rows("endpoints_reseal", after, *secrets, headers)
                total += 1

    def count_replay(self, id: Id, since: When, until: When | None = None) -> int:
        with self._found(id) as (session, found):
            return int(session.value("endpoints_replay_count", found["id"], *session.span(since, until)))

    def replay(self, id: Id, since: When, until: When | None = None, progress: Progress = unreported) -> int:
        """Sends it the retained history of its tenant and topics, behind its backlog. Returns how many."""
        total = 0
        with self._found(id) as (session, found), self._open() as guard, guard.transaction():
            if found["disabled_at"]:
                raise RelayError(f"That endpoint is disabled. First run: relay endpoints enable {id}")
            guard.rows("replay_hold_retention")
            route = session.route(found["route"])["id"]
            after, upto = session.span(since, until)
            while after is not None:
                step = session.row("endpoints_replay_step", found["id"], after, upto)
                after, total = step["at_seq"], total + step["copied"]
                progress(step["copied"])
                while after and step["copied"] and session.value("replay_is_crowded", route, REPLAY_ROOM):
                    time.sleep(0.02)
        return total

    @property
    def _keyring(self) -> Keyring:
        return Keyring(self._keys)

    def _own(self, tenant: str | None) -> str | None:
        if self._tenant and tenant not in (None, self._tenant):
            raise RelayError("This view is bound to another tenant.")
        return self._tenant or tenant

    @contextmanager
    def _found(self, id: Id) -> Iterator[tuple[Session, Row]]:
        """Every call that takes an id goes through here, and so through the check of its tenant."""
        hint = "" if self._tenant else " See: relay endpoints list"
        try:
            wanted = UUID(str(id).strip().removeprefix("endpoint:")[:36])
        except ValueError:
            raise NotFound(f"An endpoint's id is a whole UUID.{hint}") from None
        with self._open() as session, _refusals():
            if not (rows := session.rows("endpoints_find", wanted, self._tenant)):
                raise NotFound(f"No endpoint has the id {wanted}.{hint}")
            yield session, rows[0]

    def _steer(self, id: Id, message: Id, *, resend: bool) -> str:
        with self._found(id) as (session, found):
            if was := session.value("endpoints_steer_message", found["id"], message_id(message), resend):
                return str(was)
        raise NotFound("This endpoint has no such message, or it is no longer retained.")

    def _columns(
        self, id: UUID, route: Row, sealed_headers: bytes | None, url: str | None, changes: Changes
    ) -> Row:
        if unknown := changes.keys() - Changes.__annotations__.keys():
            raise TypeError(f"An endpoint has no field {min(unknown)}.")
        columns: Row = {name: value for name, value in changes.items() if value is not None}
        if url is not None:
            columns["url"] = fields.checked_url(url, route)
        if "topics" in columns:
            columns["topics"] = fields.checked_topics(columns["topics"], route)
        if "max_in_flight" in columns:
            columns["max_in_flight"] = columns["max_in_flight"] or None
        if "rate_limit" in columns:
            columns["rate_limit"] = fields.checked_rate(columns["rate_limit"])
        if (given := columns.pop("headers", None)) is not None:
            stored = self._keyring.open_headers(id, sealed_headers) if None in given.values() else {}
            headers = fields.checked_headers(given, stored)
            sealed = self._keyring.seal_headers(id, headers)
            columns |= {"sealed_headers": sealed and f"\\x{sealed.hex()}", "header_names": list(headers)}
        return columns


def _described(session: Session, id: UUID) -> Row:
    if rows := session.rows("endpoints_list", id, None, None, None, None, 1, 0):
        return rows[0]
    raise NotFound(f"Endpoint {id} has just been removed.")


def _route(session: Session, given: str | None) -> Row:
    routes = {row["name"]: row for row in session.rows("endpoints_routes")}
    if not routes:
        raise RelayError('No route delivers to endpoints. Give one to = "endpoints:" and run: relay migrate')
    if given in routes or (given is None and len(routes) == 1):
        return routes[given or min(routes)]
    raise RelayError(f"Name the route, which must be one of: {', '.join(routes)}.")


def _tend(session: Session, id: UUID) -> None:
    give_up_at = time.monotonic() + TEND_SECONDS
    while session.value("endpoints_tend", id, TEND_STEP) and time.monotonic() < give_up_at:
        pass


@contextmanager
def _refusals() -> Iterator[None]:
    """Bad input is the caller's to mend, and must not pass for an outage."""
    try:
        yield
    except psycopg.IntegrityError as error:
        rule = error.diag.constraint_name
        reason = f"the rule is that {rule.replace('_', ' ')}" if rule else one_line(error)
        raise RelayError(f"The endpoint is refused: {reason}.") from None
