"""Takes the steps of docs/moving.md, as that page writes them."""

import os
import subprocess
import time

from tests.support.pages import code_blocks
from tests.support.waiting import wait_until


class Move:
    def __init__(self, old, new):
        self._steps = iter(code_blocks("moving.md", "sh"))
        path = f"{old.binaries}{os.pathsep}{os.environ['PATH']}"
        self._environment = os.environ | {"OLD": old.url, "NEW": new.url, "PATH": path}

    def subscribe(self):
        self._run(next(self._steps))
        self._repeat(next(self._steps))

    def cut_over(self):
        self._run(next(self._steps))
        self._repeat(next(self._steps))
        self._run(next(self._steps))
        assert next(self._steps, None) is None

    def _repeat(self, script):
        wait_until(lambda: self._run(script) == "t\n" or time.sleep(0.2), 120)

    def _run(self, script):
        done = subprocess.run(
            ["sh", "-ec", script], env=self._environment, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0 and "ERROR" not in done.stderr, done.stderr
        return done.stdout


# Without these a subscriber starts its next worker, and confirms what it has, only after seconds.
BRISK = {
    "wal_level": "logical",
    "wal_retrieve_retry_interval": "50ms",
    "wal_receiver_status_interval": "1s",
    "max_sync_workers_per_subscription": 4,
    "max_logical_replication_workers": 6,
}
