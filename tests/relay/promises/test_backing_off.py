"""A route holds back as a whole when its destination says so, or fails for every key."""

import pytest

from relay.worker.breaker import KEYS_IN_A_ROW


def send_many(project, count, key="'k' || n"):
    project.db.execute(
        f"INSERT INTO relay.outbox (topic, key, payload)"
        f" SELECT 'test', {key}, to_json(n) FROM generate_series(1, {count}) n"
    )


def test_being_told_to_slow_down_holds_the_route_on_every_host_and_uses_no_attempt(project, db):
    project.app("""
    from relay.errors import SlowDown

    @app.handler("*", max_attempts=1)
    async def told(message):
        note(message, route="told")
        if not (HERE / "rested").exists():
            raise SlowDown("answered 429", after="10m")

    @app.handler("*")
    async def other(message):
        note(message, route="other")
    """)
    project.send(0)
    first = project.start()
    project.wait_until(lambda: project.count("route WHERE slowed_until > now() + interval '5 minutes'"))
    project.start()
    assert first.stop() == 0
    send_many(project, 20)
    project.wait_for_notes(21, route="other")
    assert project.payloads(route="told") == [0]

    project.write("rested")
    db.execute("UPDATE relay.route SET slowed_until = now(); UPDATE relay.run SET due = now()")
    project.wait_until_settled()
    assert (len(project.notes(route="told", attempt=1)), project.count("dead_letter")) == (22, 0)


def test_when_every_key_fails_the_route_probes_and_one_bad_message_is_the_only_dead_letter(project, db):
    project.app("""
    @app.handler("*", backoff=0.02, max_attempts=5)
    async def flaky(message):
        note(message)
        if message.payload == 7 or len((HERE / "notes").read_bytes().splitlines()) < 50:
            raise OSError("503")
    """)
    send_many(project, 300)
    done = project.drain()
    assert db.execute("SELECT payload FROM relay.dead_letter").fetchall() == [(7,)]
    assert set(project.payloads()) == set(range(1, 301))
    # From the 32nd failure on, each attempt waited for its turn as a probe.
    times = [note["at"] for note in project.notes()[KEYS_IN_A_ROW - 1 : 50]]
    assert times[-1] - times[0] > 1
    assert "route.failing" in done.stderr
    assert "route.recovered" in done.stderr


@pytest.mark.parametrize("key", ["NULL", "'k' || n", "'k' || n % 500"])
def test_a_receiver_that_fails_every_first_attempt_is_not_probed_message_by_message(project, key):
    project.app("""
    @app.handler("*", backoff=0.05)
    async def reluctant(message):
        if message.attempt == 1:
            raise OSError("not at first")
    """)
    send_many(project, 1000, key)  # as probes these would take over four minutes
    project.start()
    project.wait_until_settled()
    assert project.count("dead_letter") == 0


def test_a_good_message_behind_a_flood_of_bad_ones_is_not_held_up_by_them(project):
    project.app("""
    @app.handler("*", backoff=600)
    async def picky(message):
        note(message)
        if message.payload < 1000:
            raise ValueError
    """)
    send_many(project, 1000)
    project.start()
    project.wait_for_notes(1, payload=1000)
    assert project.payloads().index(1000) < 2 * KEYS_IN_A_ROW


def test_an_error_in_intake_stops_no_claims_and_is_reported(project, db):
    project.app("""
    @app.handler("*")
    async def notes(message):
        note(message)
    """)
    project.cli("migrate")
    project.send(1, 2, 3)
    db.execute("SELECT relay.intake(100, 60)")
    db.execute("""
        CREATE FUNCTION no_space() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE disk_full; END $$;
        CREATE TRIGGER no_space BEFORE INSERT ON relay.message FOR EACH ROW EXECUTE FUNCTION no_space()
    """)
    project.send(4)
    project.start()
    project.wait_for_notes(3)
    project.wait_until(lambda: project.count("current_problem WHERE kind = 'intake' AND fix ~ 'disk space'"))
    db.execute(
        "CREATE OR REPLACE FUNCTION no_space() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END'"
    )
    project.wait_until(lambda: 4 in project.payloads() and not project.count("current_problem"))
    assert sorted(project.payloads()) == [1, 2, 3, 4]
