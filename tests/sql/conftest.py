import pytest

from tests.sql.desk import Desk


@pytest.fixture
def topics():
    return ["*"]


@pytest.fixture
def desk(db, database_url, topics):
    """A `Desk` with the route `jobs`. Its runs are checked at the end."""
    desk = Desk(db, database_url)
    desk.route("jobs", topics)
    yield desk
    assert not desk.wrong_runs()
