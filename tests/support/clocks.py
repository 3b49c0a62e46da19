"""A wall clock of its own for a host, by libfaketime. The monotonic clock stays true."""

from pathlib import Path

import pytest

from tests.support.validators import go_without, validator


def find_library():
    validator("faketime")
    found = sorted(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
    return found[0] if found else go_without("libfaketime is not installed")


def can_fake_clocks():
    try:
        return bool(find_library())
    except (pytest.skip.Exception, pytest.fail.Exception):
        return False


class FakeClock:
    """A process that is given `environment` follows each `set` within about a second.

    `time.sleep` fails in it, through a fault of libfaketime 0.9.10. Wait on an event instead.
    """

    def __init__(self, path, offset=0):
        self._path = path
        self.set(offset)
        self.environment = {
            "LD_PRELOAD": str(find_library()),
            "FAKETIME_TIMESTAMP_FILE": str(path),
            "FAKETIME_CACHE_DURATION": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            "NO_FAKE_STAT": "1",
        }

    def set(self, offset):
        """Seconds ahead of the true time."""
        draft = self._path.with_suffix(".draft")
        draft.write_text(f"{offset:+d}\n")
        draft.replace(self._path)


def clean_up_after(pid):
    """A process that was killed leaves libfaketime's shared memory behind."""
    for name in (f"faketime_shm_{pid}", f"sem.faketime_sem_{pid}"):
        Path("/dev/shm", name).unlink(missing_ok=True)
