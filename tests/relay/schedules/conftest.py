import pytest

from relay.schedules import firing
from relay.schedules.definitions import Schedule, ScheduleOptions
from relay.store.database import Database


@pytest.fixture
async def start(database_url):
    """Starts the duty as a host would, with `nightly` if given its settings. The test takes its steps."""
    databases = []

    async def start(**options):
        databases.append(database := Database(database_url, "relay", 10))
        await database.connect()
        declared = [Schedule("nightly", ScheduleOptions(**options))] if options else []
        duty = firing.Schedules(database, declared)
        await duty.reconnected()
        await duty.step()
        return duty

    yield start
    for database in databases:
        database.close()
