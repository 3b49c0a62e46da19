"""Purge, erase, remove and rename."""

import random
from itertools import count

import pytest

from relay.admin import Which, messages, routes
from relay.endpoints import Endpoints
from tests.support import customers

ROUTES = {"ordered": {}, "skipping": {"holds": False}, "unordered": {"ordered": False}}


def states(admin, id):
    return [(each["route"], each["state"]) for each in admin.messages.show(id)["deliveries"]]


@pytest.mark.parametrize("seed", range(4))
def test_runs_stay_right_and_nothing_else_is_lost_whatever_workers_hold(stage, admin, seed, monkeypatch):
    monkeypatch.setattr(routes, "STEP", 7)
    monkeypatch.setattr(messages, "ERASE_STEP", 3)
    chance, numbers = random.Random(seed), count()
    for name, options in ROUTES.items():
        stage.route(name, **options)
    keys, held = {}, []
    delivered = {name: [] for name in ROUTES}
    gone = {name: set() for name in ROUTES}

    def payloads(rows):
        return {payload for (payload,) in stage.db.execute(f"SELECT payload FROM relay.{rows}")}

    for _ in range(110):
        route, key = chance.choice(list(ROUTES)), chance.choice("abc")
        action = chance.choices(["send", "claim", "settle", "purge", "erase", "discard"], [5, 7, 6, 1, 1, 1])[
            0
        ]
        if action == "send":
            for _ in range(chance.randint(1, 8)):
                number = next(numbers)
                keys[number] = chance.choice([*"aabbccdef", None, None])
                stage.send(number, key=keys[number], intake=False)
            stage.intake()
        elif action == "claim":
            held += [
                (route, claim) for claim in stage.claim(route, chance.randint(1, 6), chance.randint(1, 3))
            ]
        elif action == "settle" and held:
            route, claim = held.pop(chance.randrange(len(held)))
            done = chance.randint(0, len(claim.messages))
            error = "no" if done < len(claim.messages) and chance.random() < 0.6 else None
            delivered[route] += stage.settle(claim, done, error, dead=chance.random() < 0.5)
        elif action == "purge":
            expected = admin.routes.owed(route)
            assert admin.routes.purge(route) == expected["pending"]
            assert admin.routes.owed(route) == expected | {"pending": 0, "backing_off": 0}
            valid = set(stage.db.execute("SELECT lane, token FROM relay.run"))
            claims = [claim for name, claim in held if name == route and (claim.lane, claim.token) in valid]
            kept = {payload for claim in claims for _, payload in claim.messages}
            gone[route] |= (
                set(keys)
                - kept
                - {int(d["payload"]) for d in admin.dead.find(Which(route=route), contents=True)}
            )
        elif action == "erase":
            assert admin.messages.count_key(key) == admin.messages.erase(key, patience=0)
            erased = {number for number in keys if keys[number] == key}
            assert not erased & (payloads("message") | payloads("dead_letter"))
            for name in ROUTES:
                gone[name] |= erased
        elif action == "discard":
            gone[route] |= {int(d["payload"]) for d in admin.dead.find(Which(route=route), contents=True)}
            admin.dead.discard(Which(route=route))
        if chance.random() < 0.1:
            stage.db.execute("SELECT relay.tidy(0)")
        assert stage.wrong_runs() == [], action

    stage.db.execute("SELECT relay.release('w', '{}')")
    admin.dead.retry(Which())
    for name in ROUTES:
        admin.routes.retry_now(name)
        rest = stage.deliver(name)
        assert not gone[name] & set(rest)
        assert set(delivered[name]) | set(rest) | gone[name] == set(keys)
        delivered[name] += rest
    for key in "abc":
        firsts = [number for number in dict.fromkeys(delivered["ordered"]) if keys[number] == key]
        assert firsts == sorted(firsts)
    assert stage.one("SELECT count(*) FROM relay.run") == 0


def test_what_was_purged_behind_a_claim_stays_purged_when_its_key_gets_more(stage, admin):
    stage.route("mail")
    stage.route("audit")
    ids = stage.send(1, 2, 3, key="k")
    [claim] = stage.claim("mail", 1)
    assert admin.routes.purge("mail") == 2
    stage.send(4, key="k")

    assert stage.claim("mail") == []
    assert stage.settle(claim) + stage.deliver("mail") == [1, 4]
    assert stage.deliver("audit") == [1, 2, 3, 4]
    assert states(admin, ids[1]) == [("audit", "delivered"), ("mail", "dropped")]


def test_erase_waits_for_a_claim_so_that_other_keys_are_not_repeated(stage, admin):
    stage.route("mail", ordered=False)
    for number, key in enumerate("abab"):
        stage.send(number, key=key, intake=False)
    stage.intake()
    claims, delivered = stage.claim("mail"), []

    def settle_after_the_first_pass(_):
        if next(steps) == 2:
            delivered.extend(stage.settle(claims[0]))

    steps = count()
    assert admin.messages.erase("a", settle_after_the_first_pass, patience=60) == 2
    assert delivered + stage.deliver("mail") == [0, 1, 2, 3]


def test_erase_reaches_the_outbox_the_log_and_dead_letters_that_outlived_it(stage, cli):
    stage.route("mail", topics=["test"], holds=False)
    stage.send("secret dead", key="ann")
    stage.bury("mail")
    stage.db.execute("SELECT relay.prune(0, 0, 60, 1000)")
    stage.send("secret delivered", key="ann")
    stage.deliver("mail")
    stage.send("secret unrouted", key="ann", topic="other")
    stage.send("secret pending", key="ann")
    stage.send("kept", key="Ann")
    stage.send("secret waiting", key="ann", intake=False)

    assert "erase 5 messages with key ann" in cli("erase", "--key", "ann", exit_code=1).stderr
    assert cli("erase", "--key", "ann", "--dry-run").json() == {"erased": 0, "matched": 5, "dry_run": True}
    assert cli("erase", "--key", "ann", "--yes").json()["erased"] == 5

    for table in ("outbox", "message", "dead_letter"):
        assert stage.one(f"SELECT count(*) FROM relay.{table} t WHERE t::text ~ 'secret|ann'") == 0
    assert stage.deliver("mail") == ["kept"]


@pytest.fixture
def endpoint(stage):
    stage.route("hooks")
    stage.route("hooks-delivery", topics=["none"])
    return stage.one(
        "INSERT INTO relay.endpoint (route, url) VALUES ('hooks', 'https://a.example') RETURNING id"
    )


def test_erase_reaches_endpoints_copies_and_what_a_source_could_not_enqueue(stage, admin, endpoint):
    def fan_out(payload, key):
        stage.send(payload, key=key)
        [claim] = stage.claim("hooks")
        customers.fan_out(stage.db, "hooks", [seq for seq, _ in claim.messages])
        stage.settle(claim)

    stage.db.execute("UPDATE relay.endpoint SET serial = true")  # so that one dead letter holds the others
    for payload, key in [("secret dead", "ann"), ("first", "bob"), ("secret held", "ann"), ("second", "bob")]:
        fan_out(payload, key)
        stage.intake()
    stage.bury("hooks-delivery")
    fan_out("secret in the outbox", "ann")
    stage.db.execute(
        "INSERT INTO relay.refused (source, reason, id, key, body)"
        " VALUES ('s', 'r', gen_random_uuid(), 'ann', '')"
    )
    assert "refused" in [finding.check for finding in admin.doctor()]

    assert admin.messages.count_key("ann") == admin.messages.erase("ann") == 7
    for table in ("outbox", "message", "dead_letter", "refused"):
        assert stage.one(f"SELECT count(*) FROM relay.{table} t WHERE t::text ~ 'secret|ann'") == 0
    assert stage.wrong_runs() == []
    assert stage.deliver("hooks-delivery") == ["first", "second"]


def test_a_route_with_endpoints_is_renamed_whole_and_not_removed(stage, admin, cli, endpoint):
    stage.leave()
    for name in ("hooks", "hooks-delivery"):
        assert "has 1 endpoint" in cli("routes", "remove", name, "--yes", exit_code=1).stderr
    admin.routes.rename("hooks", "out")
    assert [route["name"] for route in admin.routes.all()] == ["out", "out-delivery"]
    assert Endpoints(admin.url).get(endpoint)["route"] == "out"


def test_purge_needs_yes_and_keeps_dead_letters(stage, cli):
    stage.route("mail")
    stage.send(1, 2, 3, key="k")
    stage.bury("mail")

    assert "add --yes" in cli("routes", "purge", "mail", exit_code=1).stderr
    assert (
        cli("routes", "purge", "mail", "--yes", "--text").stdout == "Purged 2 pending messages from mail.\n"
    )
    cli("dead", "retry", "--all")
    assert stage.deliver("mail") == [1]


def test_remove_refuses_a_served_route_and_leaves_no_copy_for_others_to_adopt(stage, cli, admin):
    stage.route("old")
    stage.send(1)
    stage.bury("old")
    stage.send(2, key="k")
    stage.bury("old")
    stage.send(3, key="k")
    admin.dead.retry(Which(ids=[next(admin.dead.find())["id"]]))

    assert "A live host serves old" in cli("routes", "remove", "old", "--yes", exit_code=1).stderr
    stage.leave()
    assert "add --yes" in cli("routes", "remove", "old", exit_code=1).stderr
    assert cli("routes", "remove", "old", "--yes").json() == {"removed": 3, "matched": 3, "dry_run": False}
    stage.intake()
    status = admin.status()
    assert (status["routes"], status["outbox"], status["unrouted"]) == ({}, 0, 0)


def test_a_renamed_route_keeps_its_backlog(stage, cli):
    stage.route("old")
    stage.route("other")
    stage.send(1, 2)

    assert "Stop those hosts" in cli("routes", "rename", "old", "new", exit_code=1).stderr
    stage.leave()
    assert "already a route" in cli("routes", "rename", "old", "other", exit_code=1).stderr
    assert "cannot name a route" in cli("routes", "rename", "old", "a b", exit_code=1).stderr
    cli("routes", "rename", "old", "new")
    stage.route("new")
    assert stage.deliver("new") == [1, 2]


def test_retry_now_ends_a_back_off_but_frees_no_held_key(stage, cli):
    stage.route("mail")
    stage.send("dead", key="a")
    stage.bury("mail")
    stage.send("failed", key="b")
    stage.settle(stage.claim("mail")[0], 0, "timeout")
    assert stage.deliver("mail") == []

    assert cli("routes", "retry-now", "mail").json()["retried"] == 1
    assert stage.deliver("mail") == ["failed"]


def test_purge_and_erase_under_a_running_host_lose_and_repeat_nothing_else(project, admin):
    project.app("""
        async def slowly(message: relay.Message):
            await asyncio.sleep(0.002)
            note(message)
        app.handler("*", name="kept", ordered=False, concurrency=8)(slowly)

        @app.handler("*", name="purged")
        async def purged(message: relay.Message):
            await asyncio.sleep(0.01)
    """)
    project.start(workers=2)
    project.db.execute(
        "INSERT INTO relay.outbox (topic, key, payload)"
        " SELECT 't', 'k' || n % 5, to_json(n) FROM generate_series(1, 3000) n"
    )
    project.wait_for_notes(50)
    admin.messages.erase("k0", patience=60)
    admin.routes.purge("purged")
    project.wait_until_settled()

    assert sorted(n for n in project.payloads() if n % 5) == [n for n in range(1, 3001) if n % 5]
    assert project.count("message WHERE key = 'k0'") == 0


def test_erase_reaches_attempts_job_records_and_large_payloads(stage, admin):
    stage.route("mail")
    stage.send("secret" * 500, key="ann")
    [claim] = stage.claim("mail")
    stage.db.execute("""SELECT relay.save_job('mail', 1, NULL, 1, '"secret"', 0.5)""")
    stage.settle(claim, 0, "secret", dead=True)
    stage.db.execute("SELECT relay.copy_messages('{1}', '{1}', false)")
    stage.db.execute("UPDATE relay.route SET last_error = 'secret'")
    tables = ["attempt", "job", "large_payload", "payload_share", "dead_letter", "message", "outbox"]
    assert [table for table in tables if not stage.one(f"SELECT count(*) FROM relay.{table}")] == []
    admin.messages.erase("ann")
    assert [table for table in tables if stage.one(f"SELECT count(*) FROM relay.{table}")] == []
    assert "secret" not in stage.one("SELECT last_error FROM relay.route")


@pytest.mark.parametrize("key_is_held", [False, True])
def test_erase_reaches_the_last_error_of_a_dead_letter_that_has_outlived_its_attempts(
    stage, admin, key_is_held
):
    stage.route("mail", holds=key_is_held)
    stage.send("secret", key="ann")
    stage.bury("mail", "secret")
    stage.db.execute("UPDATE relay.route SET last_error = 'secret'")
    stage.db.execute("SELECT relay.prune(0, 0, 0, 100), relay.prune_records(0, 100)")
    admin.messages.erase("ann")
    assert "secret" not in stage.one("SELECT last_error FROM relay.route")
