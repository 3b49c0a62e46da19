from contextlib import suppress

import click

from pool import Settings
from relay.admin import Admin, Finding
from relay.admin.encoding import to_json
from relay.cli import layout
from relay.cli.operating import max_age_option, with_admin
from relay.sources import installing
from relay.store.connection import Unavailable, connect

_UNREADABLE = ("database", "schema", "table_locked", "table_missing")


@click.command("doctor")
@max_age_option
@with_admin
def command(admin: Admin, as_json: bool, max_age: float) -> None:
    """Name what is wrong, and how to mend it. Exits 1 if there is a problem; notes alone do not count.

    Example: relay doctor
    """
    found = admin.doctor(max_age)
    found = [*_in_source_settings(admin, found), *found]
    is_well = all(finding.level != "problem" for finding in found)
    click.echo(to_json({"ok": is_well, "findings": found}) if as_json else layout.findings(found))
    raise SystemExit(0 if is_well else 1)


def _in_source_settings(admin: Admin, known: list[Finding]) -> list[Finding]:
    """Triggers that differ from the settings, which the database alone cannot tell."""
    settings = Settings.load("relay", config=click.get_current_context().params["config"])
    if settings.names("sources") and not any(each.check in _UNREADABLE for each in known):
        with suppress(Unavailable), connect(admin.url) as conn:
            named = {name for name, source in admin.sources().items() if source["state"] == "failing"}
            faults = installing.faults(conn, admin.schema, settings)
            return [
                Finding("source_failing", "problem", cause, fix)
                for name, cause, fix in faults
                if name not in named
            ]
    return []
