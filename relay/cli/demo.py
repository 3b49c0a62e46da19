import os
import signal
import sys

import click

# Whatever could point the demo at the caller's own database, routes, collector or service manager.
_CALLERS_SETTINGS = ("RELAY_", "DATABASE_URL", "WEB_CONCURRENCY", "PG", "OTEL_", "NOTIFY_SOCKET", "WATCHDOG_")
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


@click.command("demo")
def command() -> None:
    """See the whole system work, on an embedded PostgreSQL. It reads none of your settings.

    It places orders, relays them to a handler and a webhook, kills one worker and hangs another,
    then checks that everything arrived in order. It leaves nothing behind.
    """
    for name in list(os.environ):
        if name.upper().startswith(_CALLERS_SETTINGS) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    for number in _STOP_SIGNALS:
        signal.signal(number, _leave)

    from relay.demo.story import tell

    sys.exit(0 if tell() else 1)


def _leave(number: int, _: object) -> None:
    for other in _STOP_SIGNALS:  # a second Ctrl-C must not cut the clean-up short
        signal.signal(other, lambda *_: None)
    sys.exit(128 + number)
