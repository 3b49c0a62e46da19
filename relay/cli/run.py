from pathlib import Path

import click

from relay.cli.common import app_argument, config_option, load_app


@click.command("run")
@app_argument
@config_option
@click.option(
    "--workers", type=int, metavar="N", help="How many worker processes. [default: one for each CPU]"
)
@click.option(
    "--until-empty", is_flag=True, help="Exit once nothing is due, in flight or waiting for a retry."
)
@click.option("--serve", multiple=True, metavar="PATTERN", help="Serve only these routes. May be repeated.")
@click.option("--skip", multiple=True, metavar="PATTERN", help="Leave these routes to other hosts.")
@click.option("--reload", is_flag=True, help="Replace the workers when a file changes, for development.")
def command(
    target: str | None,
    config: Path | None,
    workers: int | None,
    until_empty: bool,
    serve: tuple[str, ...],
    skip: tuple[str, ...],
    reload: bool,
) -> None:
    """Relay messages until stopped. SIGTERM drains, and SIGHUP reloads code and settings.

    Example: relay run shop.outbox:app --workers 4
    """
    flags = {
        "workers": workers,
        "until_empty": until_empty or None,
        "reload": reload or None,
        "serve": ",".join(serve) or None,
        "skip": ",".join(skip) or None,
    }
    load_app(target, config, {name: value for name, value in flags.items() if value is not None}).run()
