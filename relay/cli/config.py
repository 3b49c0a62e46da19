import json
from pathlib import Path

import click

from pool import printable
from relay.cli.common import app_argument, config_option, load_app

_WIDEST_VALUE = 44  # a longer one pushes only its own origin aside


@click.command("config")
@app_argument
@config_option
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(target: str | None, config: Path | None, as_json: bool) -> None:
    """Check the settings as a start would, and show each with its origin. Secrets are masked.

    Example: RELAY_ENVIRONMENT=staging relay config shop.outbox:app
    """
    app = load_app(target, config)
    app.check()
    settings = app.settings
    report = settings.report()
    if as_json:
        described = {
            "environment": settings.environment,
            "root": str(settings.root),
            "files": [str(file) for file in settings.files],
            "settings": {each.path: {"value": each.value, "origin": each.origin} for each in report},
        }
        click.echo(json.dumps(described, indent=2))
        return
    rows = [("SETTING", "VALUE", "ORIGIN")]
    rows += [(printable(each.path), _show(each.value), printable(each.origin)) for each in report]
    path_width = max(len(path) for path, _, _ in rows)
    value_width = max(len(value) for _, value, _ in rows if len(value) <= _WIDEST_VALUE)
    for path, value, origin in rows:
        click.echo(f"{path:{path_width}}  {value:{value_width}}  {origin}")
    files = ", ".join(map(str, settings.files))
    click.echo("\n" + printable(f"Read {files}" if files else f"Found no settings file in {settings.root}"))


def _show(value: object) -> str:
    if value is None:
        return "-"
    whole = isinstance(value, float) and value.is_integer()
    return printable(f"{value:.0f}" if whole else json.dumps(value, ensure_ascii=False))
