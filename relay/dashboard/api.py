"""What the pages ask for. Each function takes the path's and the query's parameters."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict

from pool import mask
from relay.admin import Admin, NotFound, Which, findings
from relay.admin.encoding import as_text
from relay.admin.messages import SHORT_ID
from relay.admin.session import Row
from relay.dashboard.site import Answer, Given
from relay.endpoints import Endpoints
from relay.errors import RelayError

ROWS = 50
GROUPS = 8
PAYLOAD_SHOWN = 64 * 1024


def status(admin: Admin, given: Given) -> Row:
    return _with_findings(admin.status())


def overview(admin: Admin, given: Given) -> Row:
    now, points = admin.overview(_number(given, "seconds", 86_400) or 900, _text(given, "route"))
    return {"status": _with_findings(now), "points": points}


def workers(admin: Admin, given: Given) -> Row:
    exits = admin.exits()
    return {"workers": admin.workers(), "exits": _page(given, lambda offset, limit: exits[offset:][:limit])}


def tenants(admin: Admin, given: Given) -> Row:
    route, part = _text(given, "route"), _text(given, "tenant")
    return _page(given, lambda **window: admin.tenants(route=route, part=part, **window))


def search(admin: Admin, given: Given) -> Row:
    found = admin.messages.search(
        topic=_text(given, "topic"),
        key=_text(given, "key"),
        since=_text(given, "since"),
        until=_until(given),
        cursor=_number(given, "cursor"),
        outbox_cursor=_number(given, "outbox_cursor", least=-(2**63)),
        limit=ROWS,
    )
    # As text, since a position in the outbox can be more than a browser's numbers hold.
    return found | {"outbox_cursor": None if found["outbox_cursor"] is None else str(found["outbox_cursor"])}


def message(admin: Admin, given: Given) -> Row:
    """The payload goes as text, since a browser would round its numbers."""
    found = admin.messages.show(given["id"])
    binary = found.pop("payload_bytes")
    if binary is None and found["payload"] is None:
        return found
    body = found["payload"].encode() if binary is None else binary
    start = body[:PAYLOAD_SHOWN]
    text = as_text(start, is_cut=start != body)
    return found | {
        "payload": start.hex(" ") if text is None else text,
        "form": "json" if binary is None else "hex" if text is None else "text",
        "size": len(body),
        "is_cut": start != body,
    }


def dead_letters(admin: Admin, given: Given) -> Row:
    which = admin.dead.as_of_now(_which(given))
    return {
        "which": asdict(which),
        "count": admin.dead.count(which),
        "groups": _page(given, lambda **window: admin.dead.groups(which, **window), GROUPS),
        **admin.dead.page(which, after=_text(given, "after"), limit=ROWS),
    }


def resolve_dead(admin: Admin, given: Given) -> Row:
    which, shown = _which(given), _number(given, "count")
    act = _choose(given["action"], {"retry": admin.dead.retry, "discard": admin.dead.discard})
    if which.ids is None and which.until is None:
        raise RelayError("Give an id, or until: the time of the list that you saw.")
    # A letter's time is that of its transaction's start, so one can still turn up before `until`.
    if shown is not None and admin.dead.count(which) > shown:
        raise RelayError("The list has grown since it was shown, so nothing was done. Look at it again.")
    return {"count": act(which)}


def steer_route(admin: Admin, given: Given) -> Row:
    routes = admin.routes
    act = _choose(
        given["action"], {"pause": routes.pause, "resume": routes.resume, "retry-now": routes.retry_now}
    )
    return {"count": act(given["name"])}


def endpoints(admin: Admin, given: Given) -> Row:
    part, state = _text(given, "search"), _text(given, "state")
    if short := SHORT_ID.fullmatch(part or ""):
        part = short["head"]
    return _page(given, lambda **window: _endpoints(admin).all(search=part, state=state, **window))


def endpoint(admin: Admin, given: Given) -> Row:
    found = _endpoints(admin).get(given["id"])
    return found | {"url": mask(found["url"])}


def steer_endpoint(admin: Admin, given: Given) -> Row:
    managed = _endpoints(admin)
    act = _choose(given["action"], {"enable": managed.enable, "disable": managed.disable})
    return {"count": act(given["id"])}


READS: dict[str, Answer] = {
    "status": status,
    "overview": overview,
    "routes": lambda admin, _: admin.routes.all(),
    "sources": lambda admin, _: admin.sources(),
    "tenants": tenants,
    "workers": workers,
    "jobs": lambda admin, given: _page(given, admin.jobs),
    "schedules": lambda admin, _: admin.schedules(),
    "messages": search,
    "messages/{id}": message,
    "dead": dead_letters,
    "endpoints": endpoints,
    "endpoints/{id}": endpoint,
}
CHANGES: dict[str, Answer] = {
    "dead/{action}": resolve_dead,
    "messages/{id}/cancel": lambda admin, given: {"count": int(admin.messages.cancel(given["id"]))},
    "routes/{name}/{action}": steer_route,
    "endpoints/{id}/{action}": steer_endpoint,
}


def _with_findings(now: Row) -> Row:
    return now | {"findings": findings.in_status(now)}


def _endpoints(admin: Admin) -> Endpoints:
    """Without the encryption key, so it can neither read nor make a secret."""
    return Endpoints(admin.url, admin.schema)


def _which(given: Given) -> Which:
    filters = {
        name: _text(given, name) for name in ("route", "topic", "key", "error", "since", "fingerprint")
    }
    id = _text(given, "id")
    return Which(None if id is None else [id], until=_until(given), seq=_number(given, "seq"), **filters)


def _page(given: Given, fetch: Callable[..., list[Row]], size: int = ROWS) -> Row:
    """Some `rows` from the given offset, and the offset of the `next`, if there are more."""
    offset = _number(given, "offset", 10**9) or 0
    rows = fetch(offset=offset, limit=size + 1)
    return {"rows": rows[:size], "next": offset + size if len(rows) > size else None}


def _choose(action: str, actions: Mapping[str, Callable[..., object]]) -> Callable[..., object]:
    if action not in actions:
        raise NotFound(f"The actions are {', '.join(actions)}.")
    return actions[action]


def _text(given: Given, name: str) -> str | None:
    return None if (value := given.get(name)) is None else str(value)


def _until(given: Given) -> str | None:
    """Pages show whole seconds, so a time that was copied from one takes in all of its second."""
    text = _text(given, "until")
    return text and re.sub(r"^(\S{10}[ T]\d\d:\d\d:\d\d)(?= UTC$)", r"\1.999999", text)


def _number(given: Given, name: str, most: int = 2**63 - 1, *, least: int = 0) -> int | None:
    if (text := _text(given, name)) is None:
        return None
    if not (re.fullmatch(r"-?[0-9]{1,19}", text) and least <= int(text) <= most):
        raise RelayError(f"{name} must be a whole number from {least} to {most}.")
    return int(text)
