"""Reads cron expressions as other schedulers take them, and gives Debian's form."""

import re
from typing import NamedTuple

_NICKNAMES = {
    "@minutely": "* * * * *",
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_DAYS = ("SUNDAY", "MONDAY", "TUESDAY", "WEDNESDAY", "THURSDAY", "FRIDAY", "SATURDAY")
_MONTHS = (
    *("JANUARY", "FEBRUARY", "MARCH", "APRIL", "MAY", "JUNE"),
    *("JULY", "AUGUST", "SEPTEMBER", "OCTOBER", "NOVEMBER", "DECEMBER"),
)
# From the last field back, so that seconds may be left out.
_VALUES = (range(7), range(1, 13), range(1, 32), range(24), range(60), range(60))
_UNITS = {"second": "s", "minute": "m", "hour": "h", "day": "d"}
_WEEKDAY_NUMBER = re.compile(r"(?<![/#\d])\d+")


class Reading(NamedTuple):
    fields: tuple[str, ...] = ()
    """Five, or six with the seconds first."""
    every: str | None = None
    """A duration, in place of fields."""
    timezone: str | None = None


def read(expression: str) -> Reading:
    """Raises ValueError, also where two schedulers would read the expression differently."""
    text, zone = expression.strip(), None
    if prefix := re.match(r"(?:CRON_)?TZ=(\S+)\s+", text):
        text, zone = text[prefix.end() :], prefix[1]
    if every := re.fullmatch(r"@every\s+(.+)", text, re.IGNORECASE):
        return Reading(every=every[1])
    if rate := re.fullmatch(rf"rate\(\s*(\d+)\s+({'|'.join(_UNITS)})s?\s*\)", text, re.IGNORECASE):
        return Reading(every=rate[1] + _UNITS[rate[2].lower()])
    if text.lower() == "@reboot":
        raise ValueError("cron @reboot has no time. For work at each start, write a service")
    wrapped = re.fullmatch(r"cron\((.*)\)", text, re.IGNORECASE)
    text = wrapped[1] if wrapped else _NICKNAMES.get(text.lower(), text)
    fields = _without_year(re.sub(r"\s*,\s*", ",", text.upper()).split(), is_aws=bool(wrapped))
    if len(fields) not in (5, 6):
        raise ValueError(
            'cron must have five fields, as in "0 3 * * *": minute, hour, day, month and weekday. '
            "A sixth, for the second, goes first"
        )
    if any(re.match(r"H\b", field) for field in fields):
        raise ValueError("cron has H, for a time that the scheduler picks. Write a number there")
    fields[-1] = _weekdays(fields[-1], is_quartz=len(fields) == 6 and "?" in fields)
    fields[-2] = _abbreviated(fields[-2], _MONTHS)
    plain = [_unwrapped(field, values) for field, values in zip(reversed(fields), _VALUES, strict=False)]
    return Reading(tuple("*" if field == "?" else field for field in reversed(plain)), timezone=zone)


def _without_year(fields: list[str], *, is_aws: bool) -> list[str]:
    """AWS has no seconds, and shows itself by where its ? stands."""
    is_aws = len(fields) == 6 and (is_aws or "?" in (fields[2], fields[4]))
    if not (is_aws or len(fields) == 7):
        return fields
    if fields[-1] != "*":
        raise ValueError("cron cannot name a year. Write * there, or enqueue one message with deliver_at")
    fields = fields[:-1]
    fields[-1] = _WEEKDAY_NUMBER.sub(_counted_from_sunday, fields[-1])
    return fields


def _counted_from_sunday(number: re.Match[str]) -> str:
    """The crons that have a year, AWS's and Quartz, call Sunday 1."""
    if not 1 <= int(number[0]) <= 7:
        raise ValueError("cron with a year counts weekdays from 1, for Sunday, to 7. Write a name: MON")
    return _DAYS[int(number[0]) - 1][:3]


def _weekdays(field: str, *, is_quartz: bool) -> str:
    if is_quartz and _WEEKDAY_NUMBER.search(field):
        raise ValueError(
            "cron's weekday is a number, and 1 is Sunday in Quartz but Monday in Spring. Write MON"
        )
    short = [day[:3] for day in _DAYS]
    field = _abbreviated(field, _DAYS)
    return re.sub(rf"\b({'|'.join(short)})L\b", lambda last: f"{short.index(last[1])}L", field)


def _abbreviated(field: str, names: tuple[str, ...]) -> str:
    return re.sub(
        r"[A-Z]{4,}", lambda word: next((n[:3] for n in names if n.startswith(word[0])), word[0]), field
    )


def _unwrapped(field: str, values: range) -> str:
    """A range that runs past the end, such as 22-2 or FRI-MON, becomes a list."""
    names = {n[:3]: values[i] for i, n in enumerate({7: _DAYS, 12: _MONTHS}.get(len(values), ()))}

    def spelled_out(span: re.Match[str]) -> str:
        first, last = (int(end) if end.isdigit() else names.get(end, -1) for end in span.groups()[:2])
        step = int(span[3] or 1)
        if values == range(7) and first == 7:
            first = 0
        elif first <= last:
            return span[0]
        if first not in values or last not in values or not step:
            return span[0]  # which the parser refuses
        twice = [*values, *values][values.index(first) :]
        return ",".join(map(str, twice[: twice.index(last) + 1 : step]))

    return re.sub(r"([0-9A-Z]{1,3})-([0-9A-Z]{1,3})(?:/([0-9]{1,3}))?(?=,|$)", spelled_out, field)
