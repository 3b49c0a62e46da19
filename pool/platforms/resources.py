"""How much of the machine this container may use."""

import contextlib
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

MEMORY_PER_PROCESS = 128 * 2**20


def default_workers(root: Path = Path("/")) -> int:
    """One for each CPU that the container may use, leaving 128 MB for each and for the parent."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [cpus]
    for group in _groups(root):
        cpu = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(cpu) == 2 and min(cpu) > 0:
            limits.append(math.ceil(cpu[0] / cpu[1]))
        for memory in _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes"):
            limits.append(memory // MEMORY_PER_PROCESS - 1)
    return max(1, min(limits))


def _groups(root: Path) -> Iterator[Path]:
    """This process's CPU and memory cgroups, v1 or v2, and their ancestors, whose limits bind it too."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or {"cpu", "memory"} & set(controllers.split(",")):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


def _numbers(file: Path) -> list[int]:
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):  # no such controller, or "max"
        return []


def resident_memory() -> int:
    """Bytes that this process holds: now on Linux, at its peak on other systems."""
    if sys.platform == "linux":
        return _numbers(Path("/proc/self/statm"))[1] * os.sysconf("SC_PAGE_SIZE")
    elif sys.platform == "win32":  # noqa: RET505 - type checkers follow only an unbroken chain
        import win32api
        import win32process

        return int(win32process.GetProcessMemoryInfo(win32api.GetCurrentProcess())["WorkingSetSize"])
    else:
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def memory_of(pids: Iterable[int]) -> int:
    """Bytes that these processes hold, on Linux. A page that several share is divided between them."""
    total = 0
    for pid in pids:
        with contextlib.suppress(OSError):
            found = re.search(r"^Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.MULTILINE)
            total += int(found[1]) * 1024 if found else 0
    return total
