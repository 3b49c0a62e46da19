"""Runs an embedded PostgreSQL's commands, and cleans up once its owner is gone, however that went.

A script for a bare interpreter. It makes a scratch folder and prints its path. Then it reads one
JSON command a line, runs it to its end and prints the exit code. An empty line ends it.
"""

import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def commands(owner: int) -> Iterator[dict[str, Any]]:
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def read() -> None:
        with os.fdopen(0, "rb", buffering=0, closefd=False) as stdin:
            for line in stdin:
                lines.put(line)
        lines.put(b"")

    threading.Thread(target=read, daemon=True).start()
    # A fork of the owner would hold the pipe open, so watch the owner too.
    while sys.platform == "win32" or os.getppid() == owner:
        try:
            line = lines.get(timeout=0.2)
        except queue.Empty:
            continue
        if not line.strip():
            return
        yield json.loads(line)


def run(command: dict[str, Any], arguments: list[str]) -> int:
    folder, data = Path(command["directory"]), Path(command["directory"], "data")
    identity = {}
    if command["user"] is not None:
        identity = {"user": command["user"], "group": command["group"], "extra_groups": []}
        if sys.platform == "linux":
            # Through a descriptor, the server's user needs no way through the folders above.
            descriptor = os.open(folder, os.O_RDONLY)
            identity["pass_fds"] = [descriptor]
            data = Path(f"/proc/self/fd/{descriptor}/data")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
    with (folder / "log").open("a") as log:
        try:
            return subprocess.call(
                arguments,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=folder.anchor,
                env=environment | {"PGDATA": str(data), "LC_ALL": "C"},
                **identity,
            )
        except OSError as error:
            print(error, file=log)
            return 127
        finally:
            for descriptor in identity.get("pass_fds", []):
                os.close(descriptor)


def main(owner: int, temporary: str) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: None)  # the owner decides when it is over
    scratch = tempfile.mkdtemp(prefix="relay-pg-", dir=temporary)
    last = None  # whose `undo` is owed; a stop that fails leaves that of the start
    try:
        os.write(1, json.dumps(scratch).encode() + b"\n")
        for command in commands(owner):
            code = run(command, command["arguments"])
            if code == 0 or command["undo"]:
                last = command
            os.write(1, b"%d\n" % code)
    except BrokenPipeError:
        pass
    finally:
        try:
            if last and last["undo"]:
                run(last, last["undo"])
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
