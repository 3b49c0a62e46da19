"""A backend for `django.tasks`: a task is a message, enqueued in the caller's transaction."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar
from uuid import UUID, uuid4

from django.db import connections
from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import TaskError
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued
from django.utils import timezone
from django.utils.module_loading import import_string

from relay import errors
from relay.django.database import outbox_alias
from relay.jobs.results import UnknownMessage, outcomes
from relay.payloads import decode
from relay.producer import enqueue, statements
from relay.producer.drivers import run

F = TypeVar("F", bound=Callable[..., Any])

OF_THE_MESSAGE = ("key", "tenant", "dedupe_key", "debounce", "delay", "expires_in", "headers")
_STATUSES = {
    "waiting": TaskResultStatus.READY,
    "running": TaskResultStatus.RUNNING,
    "succeeded": TaskResultStatus.SUCCESSFUL,
}
_DETAILS = "{schema}.task_details({}::text::uuid, {}::text)::text"


@dataclass(frozen=True)
class TaskOptions:
    message: dict[str, Any]
    route: dict[str, Any]


with_options: dict[str, TaskOptions] = {}
"""By the task's dotted path."""


def options(**given: Any) -> Callable[[F], F]:
    """Goes under `@task`. Takes any route option, and those of `relay.enqueue`.

    Each of the latter is a value, or a function of the task's arguments that returns one.
    """

    def remember(function: F) -> F:
        if isinstance(function, Task):
            raise InvalidTask("Write @options(...) under @task, and not above it.")
        message = {name: value for name, value in given.items() if name in OF_THE_MESSAGE}
        route = {name: value for name, value in given.items() if name not in OF_THE_MESSAGE}
        with_options[f"{function.__module__}.{function.__qualname__}"] = TaskOptions(message, route)
        return function

    return remember


class RelayBackend(BaseTaskBackend):
    """Each of QUEUES is a route, and OPTIONS are their route options."""

    supports_defer = True
    supports_async_task = True
    supports_priority = True
    supports_get_result = True

    def enqueue(self, task: Any, args: Any, kwargs: Any) -> Any:
        self.validate_task(task)
        path = task.module_path
        result = self.new_result(task, str(uuid4()), args, kwargs, timezone.now())
        own = with_options.get(path) or TaskOptions({}, {})
        extra = {
            name: value(*args, **kwargs) if callable(value) else value for name, value in own.message.items()
        }
        if run_after := task.run_after:
            aware = timezone.make_aware(run_after) if timezone.is_naive(run_after) else run_after
            extra |= {"deliver_at": aware, "delay": None}
        if own.route and task.queue_name != import_string(path).queue_name:
            raise InvalidTask(f"{path} has route options, and so a route of its own. It cannot change queue.")
        extra["headers"] = {**(extra.get("headers") or {}), "task": path}
        payload = {"task": path, "args": result.args, "kwargs": result.kwargs}
        enqueue(
            connections[outbox_alias()],
            self.own_topic(path) if own.route else self.topic(task.queue_name),
            payload | {"priority": int(task.priority)} if task.priority else payload,
            id=result.id,
            priority=int(task.priority) or None,
            **extra,
        )
        task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> Any:
        connection = connections[outbox_alias()]
        try:
            everywhere = outcomes(connection, result_id)
        except (UnknownMessage, errors.InvalidMessage):
            raise TaskResultDoesNotExist(result_id) from None
        ours = [each for each in everywhere if (each.route or "").startswith(self.route_name())]
        outcome = (ours or everywhere)[0]
        question = statements.select(statements.default_schema(), _DETAILS)
        answer = run(connection, question, (UUID(str(result_id)).hex, outcome.route))
        details = decode(answer.encode()) if answer else {}
        if not details.get("topic", "").startswith((self.topic(""), self.own_topic(""))):
            raise TaskResultDoesNotExist(result_id)
        payload = details["payload"]
        result = self.new_result(
            self.find_task(details["topic"], payload["task"], payload.get("priority", 0)),
            str(result_id),
            payload["args"],
            payload["kwargs"],
            _moment(details["enqueued_at"]),
        )
        failures = details["failures"] or []
        result.errors.extend(task_error(each["error"], each["traceback"]) for each in failures)
        status = _STATUSES.get(outcome.state, TaskResultStatus.FAILED)
        if outcome.state in ("cancelled", "expired"):
            result.errors.append(task_error("relay.errors.Cancelled", f"The task was {outcome.state}."))
        result.worker_ids.extend([""] * details["attempts"])
        last_at = _moment(details["updated_at"])
        return changed(
            result,
            status=status,
            _return_value=outcome.value,
            finished_at=last_at if outcome.ended else None,
            last_attempted_at=last_at if details["attempts"] else None,
        )

    def topic(self, queue: str) -> str:
        return f"django.tasks.{self.alias}.{queue}"

    def own_topic(self, path: str) -> str:
        return f"django.tasks.{self.alias}:{path}"

    def route_name(self, *parts: str) -> str:
        return re.sub(r"[^\w-]", "-", "_".join(["tasks", self.alias, *parts]))

    def find_task(self, topic: str, path: str, priority: int) -> "Task[..., Any]":
        """An ImportError is retried: during a deploy, a newer worker may have the task."""
        task = import_string(path)
        if not isinstance(task, Task):
            raise errors.Reject(f"{path} is not a Django task. Decorate it with @task.")
        queue = topic.removeprefix(self.topic("")) if topic.startswith(self.topic("")) else None
        return task.using(backend=self.alias, queue_name=queue, priority=priority)

    def new_result(
        self, task: "Task[..., Any]", id: str, args: Any, kwargs: Any, enqueued_at: datetime | None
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


def changed(result: "TaskResult[..., Any]", **fields: object) -> "TaskResult[..., Any]":
    """In place, as Django's own backends do. A copy would check the arguments again."""
    for name, value in fields.items():
        object.__setattr__(result, name, value)
    return result


def task_error(error: str, traceback: str | None) -> TaskError:
    """From the stored text, which starts with the class's name unless the relay itself raised it."""
    name = error.partition(":")[0]
    path = name if "." in name else f"builtins.{name}"
    is_class = False
    if re.fullmatch(r"[\w.]+", name):
        with suppress(ImportError, ValueError):
            is_class = isinstance(import_string(path), type)
    known_path = path if is_class else "relay.errors.RelayError"
    return TaskError(exception_class_path=known_path, traceback=traceback or error)


def _moment(text: str | None) -> datetime | None:
    return None if text is None else datetime.fromisoformat(text)
