import re
from dataclasses import fields
from operator import attrgetter

import relay
from relay.cli import COMMANDS
from tests.support.pages import ROOT


def test_every_name_that_it_offers_exists():
    rows = [
        line.split("|")[2] for line in (ROOT / "docs" / "celery.md").read_text().splitlines() if "|" in line
    ]
    ours = " ".join(rows)
    names = re.findall(r"`@?(?:raise )?relay\.([\w.]+)", ours)
    assert len(names) > 10 and all(attrgetter(name)(relay) for name in names)
    assert all(hasattr(relay.App, name) for name in re.findall(r"`@app\.(\w+)", ours))
    assert set(re.findall(r"`relay (\w+)", ours)) <= COMMANDS.keys()
    options = {"retry_on", "reject_on", "soft_timeout", "max_attempts", "backoff_max", "rate_limit"}
    assert options <= {field.name for field in fields(relay.RouteOptions)} & set(re.findall(r"`(\w+)`", ours))
