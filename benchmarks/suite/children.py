"""The processes of a trial, and the JSON lines that they report in."""

import json
import queue
import subprocess
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import psutil


class TrialError(Exception):
    pass


class Reporter:
    """One process, speaking as `peers/harness.py` describes."""

    def __init__(self, lines: IO[bytes], orders: IO[bytes]) -> None:
        self.count = 0
        self._orders = orders
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._listen, args=(lines,), daemon=True)
        self._reader.start()

    @property
    def alive(self) -> bool:
        return self._reader.is_alive()

    def tell(self, word: str) -> None:
        with suppress(OSError):  # the next read says that it is gone
            self._orders.write(word.encode() + b"\n")
            self._orders.flush()

    def read(self, timeout: float = 120) -> dict[str, Any]:
        try:
            line = self._lines.get(timeout=timeout)
        except queue.Empty:
            raise TrialError(f"a process reported nothing within {timeout:g} s") from None
        if not line:
            raise TrialError("a process ended before it had reported")
        return dict(json.loads(line))

    def _listen(self, lines: IO[bytes]) -> None:
        with suppress(OSError), lines:
            for line in lines:
                if line.startswith(b'{"count"'):
                    self.count = json.loads(line)["count"]
                else:
                    self._lines.put(line)
        self._lines.put(b"")


def spawn(stack: ExitStack, command: list[Any], **options: Any) -> subprocess.Popen[bytes]:
    """Starts a process that ends with `stack`: by SIGTERM if that is enough."""
    options.setdefault("stdin", subprocess.DEVNULL)
    process = subprocess.Popen(command, **options)

    @stack.callback
    def end() -> None:
        process.terminate()
        try:
            process.wait(5)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    return process


def cpu_seconds(pids: list[int]) -> float:
    """With that of their children that have ended."""
    total = 0.0
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            total += sum(psutil.Process(pid).cpu_times()[:4])
    return total


def family(pid: int) -> list[int]:
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


def peak_megabytes(pids: list[int]) -> float:
    """The highest resident size that any of them has had."""
    statuses = [Path(f"/proc/{pid}/status").read_text() for pid in pids]
    return max(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) / 1024
