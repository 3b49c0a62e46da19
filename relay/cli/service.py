import getpass
import os
import re
import sys
from pathlib import Path

import click

import pool
from relay.cli.common import app_argument, config_option, load_app
from relay.errors import RelayError


@click.command("service")
@app_argument
@config_option
@click.option("--name", default="relay", show_default=True, help="The service's name.")
@click.option("--user", help="Whom the systemd unit runs as. [default: you; for root, a dynamic user]")
@click.option("--install", is_flag=True, help="Install the Windows service.")
@click.option("--remove", is_flag=True, help="Remove the Windows service.")
def command(
    target: str | None, config: Path | None, name: str, user: str | None, install: bool, remove: bool
) -> None:
    """Print a systemd unit for `relay run` in this folder, or install or remove the Windows service.

    A service does not see your shell's variables, so keep DATABASE_URL and the like in .env.

    Example: relay service shop.outbox:app | sudo tee /etc/systemd/system/relay.service
    """
    if not re.fullmatch(r"\w[\w.-]{0,79}", name, re.ASCII):
        raise click.UsageError("--name takes up to 80 letters, digits, dots, _ and -.")
    if install and remove:
        raise click.UsageError("Give either --install or --remove.")
    if user and (install or remove):
        raise click.UsageError("--user is for systemd. Set a Windows service's account with `sc config`.")
    if remove:
        pool.remove_windows_service(name)
        click.echo(f"Removed the service {name}.")
        return
    app = load_app(target, config)
    app.check()
    arguments = ["-m", "relay", "run", *([target] if target else [])]
    arguments += ["--config", str(config.absolute())] if config else []
    if install:
        pool.install_windows_service(name, arguments, directory=Path.cwd())
        click.echo(f"Installed the service {name}. Start it with: sc start {name}")
    else:
        timeout = app.settings.bind(pool.HostOptions).shutdown_timeout
        click.echo(_unit(name, arguments, user or _ordinary_user(), timeout), nl=False)
    _warn_of_shell_variables(app.settings)


def _unit(name: str, arguments: list[str], user: str | None, shutdown_timeout: float) -> str:
    if user is None:
        note = f"It runs as a dynamic user, who must be able to read this folder and {sys.prefix}."
        click.echo(f"{note} Choose another with --user.", err=True)
    try:
        return pool.systemd_unit(
            name,
            [sys.executable, *arguments],
            directory=Path.cwd(),
            user=user,
            shutdown_timeout=shutdown_timeout,
        )
    except ValueError as error:
        raise RelayError(str(error)) from None


def _ordinary_user() -> str | None:
    try:
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return None
    return None if user == "root" else user


def _warn_of_shell_variables(settings: pool.Settings) -> None:
    """They are not copied into the service's definition, which every user of the machine can read."""
    locators = (f"{settings.name.upper()}_{name}" for name in ("CONFIG", "ROOT"))
    used = {*(setting.origin for setting in settings.report()), *locators}
    if names := sorted(used & {name.upper() for name in os.environ}):
        advice = f"Put settings in {settings.root / '.env'}, and name a file with --config."
        click.echo(f"The service will not see your shell's {', '.join(names)}. {advice}", err=True)
