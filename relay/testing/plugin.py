"""Fixtures. pytest loads this in every project that has the package, so it imports nothing early."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from relay.app import App
    from relay.testing.outbox import Outbox


@pytest.fixture(scope="session")
def relay_server_url() -> Iterator[str]:
    """The PostgreSQL server that RELAY_TEST_DATABASE_URL names, or else an embedded one."""
    from relay.testing.databases import server

    with server() as url:
        yield url


@pytest.fixture
def relay_database_url(relay_server_url: str, monkeypatch: pytest.MonkeyPatch) -> Iterator[str]:
    """An empty database of this test's own. DATABASE_URL names it meanwhile."""
    from relay.testing.databases import throwaway_database

    with throwaway_database(relay_server_url) as url:
        monkeypatch.setenv("DATABASE_URL", url)
        yield url


@pytest.fixture
def relay_app(request: pytest.FixtureRequest) -> "App":
    """The app that the setting `app` names, or a Django project's. Define this fixture to give another."""
    from relay.cli.common import checked, load_app

    if _is_django_project():
        from relay.django.testing import project_app

        return project_app()
    request.getfixturevalue("relay_database_url")
    return checked(load_app(None, None))


@pytest.fixture
def relay_outbox(relay_app: "App", request: pytest.FixtureRequest) -> Iterator["Outbox"]:
    """The app's outbox in the test's database: see what was enqueued, run it and move the clock."""
    from relay.testing.outbox import Outbox

    if _is_django_project():
        from relay.django import testing

        if request.config.pluginmanager.has_plugin("django"):
            request.getfixturevalue("db")
        outbox: Outbox = testing.Outbox(relay_app)
    else:
        outbox = Outbox(relay_app, request.getfixturevalue("relay_database_url"))
    with outbox:
        yield outbox


def _is_django_project() -> bool:
    """There, code enqueues on Django's connection, so that is the database to watch."""
    registry = getattr(sys.modules.get("django.apps"), "apps", None)
    return bool(registry and registry.ready and registry.is_installed("relay.django"))
