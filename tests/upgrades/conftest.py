import psycopg
import pytest

from tests.support.hosts import Project
from tests.upgrades import released


@pytest.fixture(scope="session")
def version_1(tmp_path_factory):
    return released.install(1, tmp_path_factory.mktemp("version-1"))


@pytest.fixture
def old(version_1, empty_url, tmp_path):
    """A project on version 1's own code, with nothing in its database yet."""
    (tmp_path / "old").mkdir()
    with psycopg.connect(empty_url, autocommit=True) as db:
        project = Project(tmp_path / "old", empty_url, db)
        project.environment |= version_1
        yield project
        project.close()
