"""States that several tests put a `Stage` in."""

import json

from tests.support.customers import fan_out


def fail_with(stage, route, error, place=None, *, traceback=None, dead=True):
    """Fails the first message of each run that is due, as a worker would report it."""
    for claim in stage.claim(route):
        seq = claim.messages[0][0]
        outcome = {"nth": 1, "seq": seq, "running": False, "dead": dead, "delay": 3600, "seconds": 0.25}
        outcome |= {"attempts": 1, "crashes": 0, "suspicion": 0}
        outcome |= {"error": error, "fingerprint": place, "traceback": traceback}
        left = int(claim.lane >= 0)
        stage.db.execute(
            "SELECT relay.settle('w', 0, %s::int[], %s::int8[], %s::int8[], %s::int8[], %s, '{0}', %s)",
            [[claim.route], [claim.lane], [claim.token], [seq * left], [left], json.dumps([outcome])],
        )


def add_endpoint(stage, url, tenant):
    sql = "INSERT INTO relay.endpoint (route, url, tenant) VALUES ('hooks', %s, %s) RETURNING id::text"
    return stage.one(sql, url, tenant)


def to_customers(stage, tenant, serial=False):
    """Fans out order-1 to the one endpoint of `tenant`, whose id is returned, and order-2 to nobody."""
    stage.route("hooks", topics=["order.*"])
    stage.route("hooks-delivery", topics=[])
    endpoint = add_endpoint(stage, "https://a.example/hooks", tenant)
    stage.db.execute("UPDATE relay.endpoint SET serial = %s", [serial])
    for key, its_tenant in ("order-1", tenant), ("order-2", "nobody"):
        stage.db.execute(
            "INSERT INTO relay.outbox (topic, key, headers, payload) VALUES ('order.paid', %s, %s, '1')",
            [key, json.dumps({"tenant": its_tenant})],
        )
    stage.intake()
    while claims := stage.claim("hooks", slots=10):
        for claim in claims:
            fan_out(stage.db, "hooks", [seq for seq, _ in claim.messages])
            stage.settle(claim)
    stage.intake()
    return endpoint
