"""Builds schedules from settings and from `@app.cron`. `docs/schedules.md` describes them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from hashlib import sha256
from typing import Any

import orjson

from pool import Duration, Settings, SettingsError
from relay.payloads import RawJSON
from relay.producer import Outgoing
from relay.routing.routes import check_name, pass_over
from relay.schedules.timing import timing


@dataclass(frozen=True)
class ScheduleOptions:
    cron: str | None = None
    every: Duration | None = None
    timezone: str | None = None
    topic: str | None = None
    key: str | None = None
    payload: Any = None
    headers: dict[str, str] = field(default_factory=dict)
    priority: int | None = None
    tenant: str | None = None
    expires_in: Duration | None = None
    overlap: bool = True
    enabled: bool = True


class Schedule:
    def __init__(self, name: str, options: ScheduleOptions) -> None:
        """Raises ValueError."""
        self.name = name
        self.topic = default_topic(name) if options.topic is None else options.topic
        self._options = options
        if not isinstance(options.overlap, bool):
            raise ValueError("overlap must be true or false")
        self.overlap = options.overlap
        self.timing = timing(options.cron, options.every, options.timezone)
        self._sample = self.message(datetime(2000, 1, 1, microsecond=1, tzinfo=UTC)).columns()

    @cached_property
    def fingerprint(self) -> str:
        parts = [self.timing.text, self._sample, *([] if self.overlap else ["no overlap"])]
        return sha256(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]

    def message(self, due_at: datetime) -> Outgoing:
        options, moment = self._options, due_at.astimezone(UTC).isoformat()
        payload = options.payload
        if payload is None:
            payload = {"schedule": self.name, "scheduled_at": moment}
        elif isinstance(payload, bytes | bytearray | memoryview):
            raise ValueError("payload must be something that JSON can hold, not bytes")
        return Outgoing(
            self.topic,
            payload,
            key=options.key,
            headers={"schedule": self.name, "scheduled-at": moment} | dict(sorted(options.headers.items())),
            priority=options.priority,
            tenant=options.tenant,
            expires_in=options.expires_in,
        )


def stored_schedule(name: str, definition: Mapping[str, Any]) -> Schedule:
    """From the column `definition`, where the payload is JSON text. Raises ValueError."""
    try:
        check_name(name, "schedule")
        payload = RawJSON(definition["payload"]) if "payload" in definition else None
        return Schedule(name, ScheduleOptions(**{**definition, "payload": payload}))
    except (SettingsError, TypeError, AttributeError) as error:
        raise ValueError(str(error)) from None


def default_topic(name: str) -> str:
    return f"schedule.{name}"


def build_schedules(
    settings: Settings, from_code: Mapping[str, Mapping[str, object]], *, skip_handlers: bool
) -> list[Schedule]:
    """With `skip_handlers`, a table with no timing is taken for the settings of an `@app.cron` not loaded."""
    schedules = []
    for name in dict.fromkeys([*from_code, *settings.names("schedules", known=from_code)]):
        check_name(name, "schedule")
        path, defaults = f"schedules.{name}", dict(from_code.get(name, {}))
        if any(settings.get(f"{path}.{kind}") is not None for kind in ("cron", "every")):
            defaults.pop("cron", None)
            defaults.pop("every", None)
        elif skip_handlers and name not in from_code:
            pass_over(settings, path)
            continue
        options = settings.bind(ScheduleOptions, path, defaults=defaults)
        if name in from_code and options.topic != defaults["topic"]:
            raise SettingsError(
                f"{path}.topic would take it from its @app.cron function. Set the topic there."
            )
        try:
            schedules += [Schedule(name, options)] if options.enabled else []
        except ValueError as error:
            raise SettingsError(f"{path}: {error}") from None
    return schedules
