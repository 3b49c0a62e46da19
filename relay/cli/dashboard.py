import ipaddress
import secrets
import socket
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import click

from pool import Settings
from pool.extras import how_to_install
from relay.admin import Admin
from relay.cli.common import config_option, load_options
from relay.options import DashboardOptions


@click.command("dashboard")
@click.option("--host", metavar="ADDRESS", help="Where to listen. [default: 127.0.0.1]")
@click.option("--port", type=int, help="0 picks a free one. [default: PORT, or 8765]")
@config_option
def command(host: str | None, port: int | None, config: Path | None) -> None:
    """Serve the dashboard. It prints a link with a new token, unless RELAY_DASHBOARD__TOKEN sets one.

    Example: relay dashboard --port 9000
    """
    if not (find_spec("uvicorn") and find_spec("starlette")):
        raise click.ClickException(f"The dashboard needs its extra. {how_to_install('dashboard')}")
    import uvicorn

    from relay.dashboard import Dashboard

    relay_options = load_options(config)
    flags = {name: value for name, value in {"host": host, "port": port}.items() if value is not None}
    settings = Settings.load(
        "relay", config=config, overrides={"dashboard": flags}, fallbacks={"dashboard.port": "PORT"}
    )
    options = settings.bind(DashboardOptions, "dashboard")
    admin = Admin(relay_options.url, relay_options.schema)
    token = options.token or secrets.token_urlsafe(24)
    app = Dashboard(admin, token=token)
    admin.routes.all()  # a wrong address or a missing schema is told now

    with _listen(options) as listener, suppress(KeyboardInterrupt):
        address, port = listener.getsockname()[:2]
        link = f"http://{f'[{address}]' if ':' in address else address}:{port}/"
        click.echo(f"The dashboard is at {link}{'' if options.token else f'?token={token}'}")
        # No access log, since the link holds the token.
        serving = uvicorn.Config(app, log_level="warning", access_log=False, timeout_graceful_shutdown=5)
        uvicorn.Server(serving).run([listener])


def _listen(options: DashboardOptions) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)[0]
        if not (options.token or ipaddress.ip_address(address[0]).is_loopback):
            # A token made here would have to be printed, and a server's output goes to its logs.
            raise click.ClickException(
                f"Other machines can reach {options.host}. Set RELAY_DASHBOARD__TOKEN, and put TLS in front."
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise click.ClickException(
            f"Cannot listen on {options.host}, port {options.port}: {error}. Choose another --host or --port."
        ) from None
