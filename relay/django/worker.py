"""The app that a Django project's handlers are declared on, and that `manage.py relay run` runs."""

from collections.abc import Iterator

import django
from django.apps import apps
from django.utils.module_loading import autodiscover_modules

from relay.app import App
from relay.django.database import share_database_url
from relay.routing.routes import Route


class DjangoApp(App):
    """Looks after the ORM's connections around each handler, as Django does around each request."""

    tested_with = "relay.django.testing.Outbox()"

    def _features(self, routes: list[Route]) -> Iterator[str]:
        yield from super()._features(routes)
        yield "relay.django"


def _add_task_routes() -> None:
    from django.tasks import task_backends

    from relay.django.tasks import RelayBackend

    if backends := [backend for backend in task_backends.all() if isinstance(backend, RelayBackend)]:
        from relay.django.running import add_routes

        autodiscover_modules("tasks")  # for those that have options, and so routes, of their own
        for backend in backends:
            add_routes(app, backend)


app = DjangoApp()

if not apps.ready and not apps.loading:
    django.setup()
share_database_url()
autodiscover_modules("relay_handlers")
if django.VERSION >= (6,):
    _add_task_routes()
