"""Fixtures. pytest loads this in every project that has the package, so it imports nothing early."""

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
def relay_app(relay_database_url: str) -> "App":
    """The app that the setting `app` names. Define a fixture of this name to give another."""
    from relay.cli.common import checked, load_app

    return checked(load_app(None, None))


@pytest.fixture
def relay_outbox(relay_app: "App", relay_database_url: str) -> Iterator["Outbox"]:
    """The app's outbox in the test's database: see what was enqueued, run it and move the clock."""
    from relay.testing.outbox import Outbox

    with Outbox(relay_app, relay_database_url) as outbox:
        yield outbox
