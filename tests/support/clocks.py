"""A wall clock of its own for a host, by libfaketime. The monotonic clock stays true."""

from pathlib import Path

from tests.support.brokers import missing


class FakeClock:
    """A process that is given `environment` follows each `set` within about a second.

    `time.sleep` fails in it, through a fault of libfaketime 0.9.10. Wait on an event instead.
    """

    def __init__(self, path, offset=0):
        libraries = sorted(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
        self._path = path
        self.set(offset)
        self.environment = {
            "LD_PRELOAD": str(libraries[0] if libraries else missing("libfaketime is not installed")),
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
