"""Finds every process that another one started, at any depth, even after that one has died.

A process group would not do: a program can leave it, and ours must stay in the terminal's and the
platform's. So a process is marked with a number in RLIMIT_LOCKS, a limit that Linux no longer uses. All
that it starts inherit the mark, through `setsid`, double forks and emptied environments. A family is a
range of marks, which lets a host's hold its workers'. On other systems a family has no members.

This file imports only the standard library, since it is also run as a script: see `guard`.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

_RLIMIT_LOCKS = 10
_BRANCHES = 1 << 16
"""Branches are handed out in turn, so a mark comes round again only after this many others."""


class Family:
    def __init__(self, first: int | None = None, size: int = _BRANCHES**2) -> None:
        """With no arguments, a new one. Its marks are far above any limit that a person would set."""
        self._first = (1 << 62 | int.from_bytes(os.urandom(4)) >> 2 << 32) if first is None else first
        self._size = size
        self._turn = 0
        self._in_use: set[int] = set()

    def __reduce__(self) -> tuple[object, ...]:
        return Family, (self._first, self._size)

    def branch(self) -> "Family":
        """A part of this family, for one process and what it starts. Give it back with `end`."""
        size = self._size // _BRANCHES
        while True:
            self._turn = self._turn % (_BRANCHES - 1) + 1
            if (first := self._first + self._turn * size) not in self._in_use:
                self._in_use.add(first)
                return Family(first, size)

    def end(self, branch: "Family") -> None:
        branch.kill()
        self._in_use.discard(branch._first)

    def join(self) -> None:
        """Marks this process, and so all that it starts from now on."""
        if sys.platform == "linux":
            import resource

            with contextlib.suppress(OSError, ValueError):  # someone has lowered the hard limit
                resource.setrlimit(_RLIMIT_LOCKS, (self._first, resource.getrlimit(_RLIMIT_LOCKS)[1]))

    def members(self) -> set[int]:
        pids = [int(name) for name in os.listdir("/proc") if name.isdecimal()] if _HAS_PROC else []  # noqa: PTH208
        return {pid for pid in pids if 0 <= _mark(pid) - self._first < self._size} - {os.getpid()}

    def kill(self) -> None:
        """Kills all but this process. It looks again, for any that were being started meanwhile."""
        killed: set[int] = set()
        while found := self.members() - killed:
            killed |= found
            for pid in found:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Has the family killed if this process dies inside the block, even by SIGKILL.

        A detached shell, which costs next to no memory, waits for the end of a pipe that only we hold.
        """
        if not _HAS_PROC or os.getpid() == 1:  # the kernel ends a container's processes with its first
            yield
            return
        import subprocess

        theirs, ours = os.pipe()
        script = 'exec 3<&0; (trap "" TERM INT HUP; read done <&3 || exec "$@") &'
        command = [sys.executable, "-I", "-S", __file__, str(self._first), str(self._size)]
        with contextlib.suppress(OSError):  # an image with no shell
            subprocess.run(
                ["/bin/sh", "-c", script, "guard", *command],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
                check=False,
            )
        os.close(theirs)
        try:
            yield
        finally:
            self.kill()
            with contextlib.suppress(OSError):
                os.write(ours, b"done\n")
            os.close(ours)


_HAS_PROC = sys.platform == "linux" and os.access("/proc/self", os.F_OK)


def _mark(pid: int) -> int:
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(OSError, StopIteration, ValueError):
            try:
                return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
            except PermissionError:
                if os.geteuid() == 0:  # root in a container may kill another user's process, but not ask this
                    with open(f"/proc/{pid}/limits") as limits:  # noqa: PTH123
                        return int(next(line for line in limits if "file locks" in line).split()[3])
    return -1


if __name__ == "__main__":
    Family(*map(int, sys.argv[1:])).kill()
