import pytest

import relay
from relay.testing import Outbox


@pytest.fixture
def app(tmp_path):
    return relay.App(root=tmp_path)


@pytest.fixture
def outbox(app, database_url):
    """Call it once the handlers are declared."""
    made = []
    yield lambda: made.append(Outbox(app, database_url)) or made[-1]
    for each in made:
        each.connection.close()
