import pytest

from tests.sql.desk import Desk


@pytest.fixture
def desk(db, database_url):
    """A `Desk` with the route `jobs`, which takes every topic. Its runs are checked at the end."""
    desk = Desk(db, database_url)
    desk.route("jobs")
    yield desk
    assert not desk.wrong_runs()
