"""A real `relay run`, and what its log says."""

import json
import os
import queue
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from relay.errors import RelayError

WORKERS = 3
SETTINGS = """
app = "relay.demo.app:app"
workers = {workers}
shutdown_timeout = 2

[routes.warehouse]
topics = ["order.*"]
to = "{url}"
secret = "{secret}"
timeout = 2
backoff = 0.3
"""


class RunningHost:
    def __init__(self, folder: Path, database_url: str, webhook_url: str, secret: str) -> None:
        folder.mkdir()
        (folder / "relay.toml").write_text(SETTINGS.format(workers=WORKERS, url=webhook_url, secret=secret))
        self._folder = folder
        self._records: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._last_lines: deque[str] = deque(maxlen=10)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "relay", "run"],
            cwd=folder,
            env=os.environ | {"DATABASE_URL": database_url, "RELAY_ROOT": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for the demo, which stops things in order
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()  # no worker outlives its parent
        self._process.wait()
        self._reader.join(2)  # the log ends when the last of them has

    def news(self) -> Iterator[dict[str, Any]]:
        """The log's records since the last call."""
        if (code := self._process.poll()) is not None:
            self._reader.join(2)
            raise RelayError(" ".join([f"The demo's host ended with exit code {code}.", *self._last_lines]))
        while not self._records.empty():
            yield self._records.get()

    def hang_a_worker(self) -> None:
        (self._folder / "hang").touch()

    def hung_worker(self) -> int | None:
        try:
            return int((self._folder / "hung").read_text())
        except (FileNotFoundError, ValueError):
            return None

    def drain(self) -> None:
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)

    def _read_log(self) -> None:
        assert self._process.stdout
        with self._process.stdout as log:
            for line in log:
                try:
                    record = json.loads(line)
                except ValueError:
                    record = {"message": line.decode(errors="replace").strip()}
                self._last_lines.append(record["message"])
                self._records.put(record)
