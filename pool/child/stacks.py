"""Where every thread and task of this process is."""

import asyncio
import sys
import threading
import traceback
from collections import Counter
from typing import Any


def all_stacks() -> str:
    """Call it on the event loop. Tasks that wait at the same place are shown once."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    parts = [
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    ]
    tasks = Counter(_awaits(task) for task in asyncio.all_tasks() if task is not asyncio.current_task())
    parts += [f"{count} task(s):\n{stack}" for stack, count in tasks.items()]
    return "".join(parts).rstrip()


def _awaits(task: "asyncio.Task[Any]") -> str:
    # Task.get_stack gives only the outermost frame of a suspended coroutine.
    frames = []
    step: Any = task.get_coro()
    while frame := getattr(step, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        step = step.cr_await
    return "".join(traceback.StackSummary.extract(frames).format())
