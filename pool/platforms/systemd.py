"""systemd's notify protocol, and a unit that uses it."""

import contextlib
import math
import os
import re
import socket
import sys
import time
from collections.abc import Sequence
from pathlib import Path


class Notifier:
    """Tells systemd how the host is doing. Does nothing without NOTIFY_SOCKET."""

    def __init__(self, *, enabled: bool) -> None:
        self._address = re.sub("^@", "\0", os.environ.get("NOTIFY_SOCKET", "")) if enabled else ""
        self._status = ""
        self._next_ping = 0.0
        microseconds = os.environ.get("WATCHDOG_USEC", "")
        ours = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._ping_every = int(microseconds) / 3e6 if ours and microseconds.isdecimal() else math.inf

    def ready(self) -> None:
        self._send("READY=1")

    def reloading(self) -> None:
        self._send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self, seconds: float) -> None:
        self._send(f"STOPPING=1\nEXTEND_TIMEOUT_USEC={int(seconds * 1e6)}")

    def status(self, text: str) -> None:
        if text != self._status:
            self._status = text
            self._send(f"STATUS={text}")

    def alive(self) -> None:
        if self._ping_every != math.inf and time.monotonic() >= self._next_ping:
            self._next_ping = time.monotonic() + self._ping_every
            self._send("WATCHDOG=1")

    def _send(self, text: str) -> None:
        if self._address and sys.platform != "win32":
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify:
                notify.setblocking(False)
                notify.sendto(text.encode(), self._address)


def systemd_unit(
    name: str,
    command: Sequence[str],
    *,
    directory: Path,
    user: str | None = None,
    shutdown_timeout: float = 25,
) -> str:
    """The text of a unit that runs `command` in `directory`, as `user` or else as a dynamic user."""
    if not all(text.isprintable() for text in (name, str(directory), user or "")):
        raise ValueError("A unit's name, directory and user cannot hold control characters.")
    return f"""\
[Unit]
Description={_literal(name)}
Wants=network-online.target
After=network-online.target

[Service]
Type=notify
ExecStart={" ".join(map(_argument, command))}
ExecReload=/bin/kill -HUP $MAINPID
WorkingDirectory={_literal(str(directory))}
{f"User={_literal(user)}" if user else "DynamicUser=yes"}
Restart=on-failure
RestartSec=2
WatchdogSec=60
KillMode=mixed
TimeoutStopSec={math.ceil(shutdown_timeout) + 5}
NoNewPrivileges=yes

[Install]
WantedBy=multi-user.target
"""


def _literal(text: str) -> str:
    return text.replace("%", "%%")


def _argument(text: str) -> str:
    if re.fullmatch(r"[\w@+=:,./-]+", text):
        return text
    escaped = re.sub(r'[\x00-\x1f"\\]', lambda found: f"\\x{ord(found[0]):02x}", text)
    return '"' + _literal(escaped).replace("$", "$$") + '"'
