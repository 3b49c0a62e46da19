"""A backend for `django.tasks`: a task is a message, enqueued in the caller's transaction."""

import dataclasses
import os
import re
import socket
import traceback
from datetime import datetime
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from django.db import connections
from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import TaskError
from django.tasks.signals import task_enqueued, task_finished, task_started
from django.utils import timezone
from django.utils.module_loading import import_string

from relay.django.database import outbox_alias
from relay.errors import Reject
from relay.message import Message
from relay.producer import enqueue

if TYPE_CHECKING:
    from relay.app import App


class RelayBackend(BaseTaskBackend):
    """Each of QUEUES is a route, and OPTIONS are their route options."""

    supports_defer = True
    supports_async_task = True

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        result = self._result(task, str(uuid4()), args, kwargs, timezone.now())
        run_after = task.run_after
        if run_after and timezone.is_naive(run_after):
            run_after = timezone.make_aware(run_after)
        enqueue(
            connections[outbox_alias()],
            self._topic(task.queue_name),
            {"task": task.module_path, "args": result.args, "kwargs": result.kwargs},
            id=result.id,
            deliver_at=run_after,
        )
        task_enqueued.send(type(self), task_result=result)
        return result

    def add_routes(self, app: "App") -> None:
        for queue in sorted(self.queues) or ["*"]:  # no QUEUES means any queue
            name = re.sub(r"[^\w-]", "-", f"tasks_{self.alias}_{queue}".removesuffix("_*"))
            app.handler(self._topic(queue), name=name, **self.options)(self._run)

    def _topic(self, queue: str) -> str:
        return f"django.tasks.{self.alias}.{queue}"

    def _started(self, message: Message) -> "TaskResult[..., Any]":
        match message.payload:
            case {"task": str(path), "args": list(args), "kwargs": dict(kwargs)}:
                # An ImportError is retried: during a deploy, a newer worker may have the task.
                task = import_string(path)
            case _:
                raise Reject("The payload is not a Django task: it needs task, args and kwargs.")
        if not isinstance(task, Task):
            raise Reject(f"{path} is not a Django task. Decorate it with @task.")
        task = task.using(backend=self.alias, queue_name=message.topic.removeprefix(self._topic("")))
        now = timezone.now()
        # Django counts attempts by this list. Which workers made the earlier ones is not kept.
        workers = [""] * (message.attempt - 1) + [f"{socket.gethostname()}:{os.getpid()}"]
        return dataclasses.replace(
            self._result(task, message.id_text, args, kwargs, message.enqueued_at),
            status=TaskResultStatus.RUNNING,
            started_at=now,
            last_attempted_at=now,
            worker_ids=workers,
        )

    def _run(self, message: Message) -> None:
        result = self._started(message)
        task_started.send(type(self), task_result=result)
        context = [TaskContext(task_result=result)] if result.task.takes_context else []
        try:
            value = result.task.call(*context, *result.args, **result.kwargs)
        except Exception as error:
            path = f"{type(error).__module__}.{type(error).__qualname__}"
            result.errors.append(TaskError(exception_class_path=path, traceback=traceback.format_exc()))
            self._finish(result, TaskResultStatus.FAILED, None)
            raise
        self._finish(result, TaskResultStatus.SUCCESSFUL, value)

    def _finish(self, result: "TaskResult[..., Any]", status: TaskResultStatus, value: object) -> None:
        finished = dataclasses.replace(result, status=status, finished_at=timezone.now())
        object.__setattr__(finished, "_return_value", value)
        # A receiver's error must not repeat a task that has run.
        task_finished.send_robust(type(self), task_result=finished)

    def _result(
        self, task: "Task[..., Any]", id: str, args: Any, kwargs: Any, enqueued_at: datetime
    ) -> "TaskResult[..., Any]":
        return TaskResult(
            task=task,
            id=id,
            status=TaskResultStatus.READY,
            enqueued_at=enqueued_at,
            started_at=None,
            last_attempted_at=None,
            finished_at=None,
            args=args,
            kwargs=kwargs,
            backend=self.alias,
            errors=[],
            worker_ids=[],
        )
