import click

from relay.admin import Admin
from relay.admin.encoding import to_json
from relay.cli import layout
from relay.cli.operating import max_age_option, with_admin


@click.command("doctor")
@max_age_option
@with_admin
def command(admin: Admin, as_json: bool, max_age: float) -> None:
    """Name what is wrong, and how to mend it. Exits 1 if there is a problem; notes alone do not count.

    Example: relay doctor
    """
    found = admin.doctor(max_age)
    is_well = all(finding.level != "problem" for finding in found)
    click.echo(to_json({"ok": is_well, "findings": found}) if as_json else layout.findings(found))
    raise SystemExit(0 if is_well else 1)
