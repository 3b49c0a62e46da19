"""Runs Django's tasks in a worker."""

import os
import socket
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from django.tasks import TaskContext, TaskResult, TaskResultStatus
from django.tasks.signals import task_finished, task_started
from django.utils import timezone
from django.utils.module_loading import import_string

from relay.app import App
from relay.django.tasks import RelayBackend, changed, task_error, with_options
from relay.errors import Reject
from relay.hooks import LastAttempt
from relay.jobs.job import Job
from relay.message import Message


@dataclass(frozen=True, slots=True, kw_only=True)
class Context(TaskContext):  # type: ignore[type-arg, misc]
    """What a task with `takes_context` gets."""

    message: Message
    job: Job | None
    """None on a route with `track = false`."""


class TaskFailed(Exception):
    """Carries the last attempt's traceback into Django's log, and so to ADMINS."""


class TaskHandler:
    def __init__(self, backend: RelayBackend) -> None:
        self._backend = backend
        self._sender = type(backend)
        self._find_task = lru_cache(maxsize=4096)(backend.find_task)
        self._worker_id = f"{socket.gethostname()}:{os.getpid()}"

    def run_tracked(self, message: Message, job: Job) -> object:
        return self._run(message, job)

    def run(self, message: Message) -> object:
        return self._run(message, None)

    def signal_failure(self, message: Message, last: LastAttempt) -> None:
        """Once it is a dead letter, so that a retry is no failure, and a task that was killed is one."""
        try:
            result = self._result(message, last.number)
        except (ImportError, Reject):  # there is no task to name
            return
        result.errors.append(error := task_error(last.error, last.traceback))
        changed(result, status=TaskResultStatus.FAILED, finished_at=timezone.now())
        try:
            raise TaskFailed(error.traceback)
        except TaskFailed:
            task_finished.send_robust(self._sender, task_result=result)

    def _run(self, message: Message, job: Job | None) -> object:
        result, now = self._result(message, message.attempt), timezone.now()
        changed(result, status=TaskResultStatus.RUNNING, started_at=now, last_attempted_at=now)
        task_started.send(self._sender, task_result=result)
        context = [Context(task_result=result, message=message, job=job)] if result.task.takes_context else []
        value = result.task.call(*context, *result.args, **result.kwargs)
        changed(result, status=TaskResultStatus.SUCCESSFUL, finished_at=timezone.now(), _return_value=value)
        # A receiver's error must not repeat a task that has run.
        task_finished.send_robust(self._sender, task_result=result)
        return value

    def _result(self, message: Message, attempts: int) -> "TaskResult[..., Any]":
        match message.payload:
            case {"task": str(path), "args": list(args), "kwargs": dict(kwargs)}:
                task = self._find_task(message.topic, path, message.payload.get("priority", 0))
            case _:
                raise Reject("The payload is not a Django task: it needs task, args and kwargs.")
        result = self._backend.new_result(task, message.id_text, args, kwargs, message.enqueued_at)
        # Django counts attempts by this list. Which workers made the earlier ones is not known here.
        result.worker_ids.extend([*[""] * (attempts - 1), self._worker_id])
        return result


def add_routes(app: App, backend: RelayBackend) -> None:
    handler = TaskHandler(backend)

    def add(topic: str, name: str, options: dict[str, Any]) -> None:
        run = handler.run_tracked if options.get("track", True) else handler.run
        options = {"name": name} | options
        app.handler(topic, **options)(run)
        app.after_dead(options["name"])(handler.signal_failure)

    for queue in sorted(backend.queues):
        add(backend.topic(queue), backend.route_name(queue), backend.options)
    if not backend.queues:  # which means any queue
        add(backend.topic("*"), backend.route_name(), backend.options)
    for path, own in list(with_options.items()):
        if own.route and getattr(task := import_string(path), "backend", None) == backend.alias:
            add(
                backend.own_topic(path),
                backend.route_name(task.queue_name, path),
                backend.options | own.route,
            )
