"""When a schedule next occurs. Times go in and come out in UTC."""

from datetime import UTC, datetime, timedelta, tzinfo
from difflib import get_close_matches
from zoneinfo import ZoneInfo, available_timezones

from pool import parse_duration
from relay.schedules import dialects

SHORTEST_INTERVAL, LONGEST_INTERVAL = 0.1, 100 * 365 * 86_400.0
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Interval:
    """Counted from 1970, so that every host has the same grid and a restart does not shift it."""

    def __init__(self, seconds: float) -> None:
        if not SHORTEST_INTERVAL <= seconds <= LONGEST_INTERVAL:
            raise ValueError("every must be at least 100ms, and at most 100 years")
        self._step = timedelta(seconds=seconds)
        self.text = f"every {seconds:.12g} s"

    def after(self, moment: datetime) -> datetime:
        return _EPOCH + ((moment - _EPOCH) // self._step + 1) * self._step


class Cron:
    def __init__(self, expression: str, zone: tzinfo) -> None:
        from cronsim import CronSimError

        fields = dialects.read(expression).fields
        self._expression, self._zone = " ".join(fields), zone
        self._follows_clock = fields[-5].startswith("*") or fields[-4].startswith("*")  # Debian's rule
        self.text = f"{self._expression} {zone}"
        try:
            self.after(datetime.now(UTC))
        except CronSimError as error:
            raise ValueError(f"cron {self._expression!r} has a {str(error).lower()}") from None

    def after(self, moment: datetime) -> datetime:
        """The library is asked only for readings of the clock: in a zone, it misses half-hour changes."""
        from cronsim import CronSim

        reading = moment.astimezone(self._zone).replace(tzinfo=None)
        first, second = self._passes(reading)
        repeats: list[datetime] = []
        # Within an hour that repeats, earlier readings are still to come.
        for wanted in CronSim(self._expression, reading - (second - first)):
            first, second = self._passes(wanted)
            while first > second and not self._follows_clock:  # a skipped time moves to the end of the gap
                wanted += timedelta(minutes=1)
                first, second = self._passes(wanted)
            if moment < first <= second:
                return min([first, *repeats])
            if first <= moment < second and self._follows_clock:
                repeats.append(second)
        raise ValueError(f"cron {self._expression!r} names a day that never comes")

    def _passes(self, reading: datetime) -> tuple[datetime, datetime]:
        """When the clock shows this, first and last. For a reading that it skips, they come reversed."""
        local = reading.replace(tzinfo=self._zone, fold=0)
        return local.astimezone(UTC), local.replace(fold=1).astimezone(UTC)


def timing(cron: str | None, every: float | None, timezone: str | None) -> Cron | Interval:
    """Raises ValueError."""
    zone = time_zone(timezone or "UTC")
    if bool(cron) == (every is not None):
        raise ValueError('set either cron = "0 3 * * *" or every = "10m", and not both')
    if not cron:
        return Interval(every or 0.0)
    reading = dialects.read(cron)
    if reading.every is not None:
        return Interval(parse_duration(reading.every))
    if reading.timezone and timezone and time_zone(reading.timezone) != zone:
        raise ValueError("cron and timezone name different time zones. Leave one out")
    return Cron(cron, time_zone(reading.timezone) if reading.timezone else zone)


def time_zone(name: str) -> tzinfo:
    if name.upper() == "UTC":  # needs no time zone database
        return UTC
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        known = {zone.lower(): zone for zone in available_timezones()}
    if name.lower() in known:
        return ZoneInfo(known[name.lower()])
    if not known:
        raise ValueError("timezone needs a time zone database. Run: pip install tzdata")
    close = get_close_matches(name.lower(), known, n=1)
    advice = f"Did you mean {known[close[0]]}?" if close else "Give one such as Europe/Oslo"
    raise ValueError(f"timezone {name!r} is not known. {advice}")
