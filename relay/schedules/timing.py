"""When a schedule next occurs. Times go in and come out in UTC."""

from datetime import UTC, datetime, timedelta, tzinfo
from difflib import get_close_matches
from zoneinfo import ZoneInfo, available_timezones

SHORTEST_INTERVAL = 0.1
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Interval:
    """Counted from 1970, so that every host has the same grid and a restart does not shift it."""

    def __init__(self, seconds: float) -> None:
        if seconds < SHORTEST_INTERVAL:
            raise ValueError("every must be at least 100ms")
        self._step = timedelta(seconds=seconds)
        self.text = f"every {seconds:.12g} s"

    def after(self, moment: datetime) -> datetime:
        return _EPOCH + ((moment - _EPOCH) // self._step + 1) * self._step


class Cron:
    def __init__(self, expression: str, zone: tzinfo) -> None:
        from cronsim import CronSimError

        fields = _NICKNAMES.get(expression.strip().lower(), expression).split()
        if len(fields) != 5:
            raise ValueError(
                'cron must have five fields, as in "0 3 * * *": minute, hour, day, month and weekday. '
                'For seconds, use every = "10s"'
            )
        self._expression, self._zone = " ".join(fields), zone
        self._follows_clock = fields[0].startswith("*") or fields[1].startswith("*")  # Debian's rule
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
