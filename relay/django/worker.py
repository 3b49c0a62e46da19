"""The app that a Django project's handlers are declared on, and that `manage.py relay run` runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import django
from asgiref.sync import iscoroutinefunction, sync_to_async
from django.apps import apps
from django.db import close_old_connections, connections, reset_queries
from django.utils.module_loading import autodiscover_modules

from relay.app import App, F
from relay.django.database import share_database_url


class DjangoApp(App):
    """Looks after the ORM's connections around each handler, as Django does around each request."""

    def __init__(self) -> None:
        super().__init__()
        self.around_handlers(_like_a_request)

    def handler(self, *topics: str, name: str | None = None, **options: object) -> Callable[[F], F]:
        declare: Callable[[Any], object] = super().handler(*topics, name=name, **options)

        def register(function: F) -> F:
            declare(_recovering(function) if iscoroutinefunction(function) else function)
            return function

        return register


@contextmanager
def _like_a_request() -> Iterator[None]:
    reset_queries()
    close_old_connections()
    try:
        yield
    finally:
        close_old_connections()


def _recovering(function: Callable[..., Any]) -> Callable[..., Any]:
    """Async handlers share the ORM's one thread, so its connection is closed only once it is broken."""

    @wraps(function)
    async def call(*arguments: object, **injected: object) -> object:
        try:
            return await function(*arguments, **injected)
        except Exception:
            await sync_to_async(_close_broken_connections)()
            raise

    return call


def _close_broken_connections() -> None:
    for connection in connections.all(initialized_only=True):
        if connection.connection is not None and not connection.is_usable():
            connection.close()


def _add_task_routes() -> None:
    from django.tasks import task_backends

    from relay.django.tasks import RelayBackend

    for backend in task_backends.all():
        if isinstance(backend, RelayBackend):
            backend.add_routes(app)


app = DjangoApp()

if not apps.ready and not apps.loading:
    django.setup()
share_database_url()
autodiscover_modules("relay_handlers")
if django.VERSION >= (6,):
    _add_task_routes()
