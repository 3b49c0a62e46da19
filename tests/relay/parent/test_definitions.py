"""Which definition of a route is in effect, while hosts of two releases come and go."""

import json
import os
import signal

import psycopg
import pytest

OLD = {"name": "billing", "topics": ["order.*"], "ordered": False, "dead_holds_key": False}
NEW = OLD | {"topics": ["order.*", "refund.*"], "ordered": True, "dead_holds_key": True, "rate_limit": 50}
AS_OLD, AS_NEW = (["order.%"], False, False, None), (["order.%", "refund.%"], True, True, 50)


class Host:
    """Does what a parent and its one worker do."""

    def __init__(self, db, name, definition):
        self.db, self.name, self.definition, self.digests = db, name, definition, []
        [self.overruled] = db.execute("SELECT relay.register_host(%s)", [json.dumps([definition])]).fetchone()
        self.join()

    def join(self):
        self.db.execute(
            "INSERT INTO relay.heartbeat (worker, host, pid, routes, session, beat_at, expires_at)"
            " VALUES (%s, 'box', 1, '{}', 1, now(), now() + interval '1 hour')",
            [self.name],
        )
        query = "SELECT relay.enrol(%s, %s)"
        [self.ids] = self.db.execute(query, [self.name, json.dumps([self.definition])]).fetchone()
        self.review()

    def review(self):
        query = "SELECT relay.review_routes(%s, %s::text[])"
        [self.digests] = self.db.execute(query, [[self.name], self.digests]).fetchone()

    def lose_worker(self):
        self.db.execute("DELETE FROM relay.heartbeat WHERE worker = %s", [self.name])
        self.db.execute("SELECT relay.refresh_routes()")

    def replace_worker(self, definition=None):
        self.lose_worker()
        self.definition = definition or self.definition
        self.join()

    def stop(self):
        self.lose_worker()
        self.review()


def migrate(db, *definitions):
    db.execute("SELECT relay.register(%s)", [json.dumps(definitions)])


def in_effect(db):
    [route] = db.execute("SELECT likes, ordered, dead_holds_key, rate_limit FROM relay.route")
    return route


def let_an_hour_pass(db):
    db.execute(
        "UPDATE relay.route_definition SET deployed_at = deployed_at - interval '1 h',"
        " started_at = started_at - interval '1 h', left_at = left_at - interval '1 h'"
    )


@pytest.fixture
def old(db):
    migrate(db, OLD)
    return Host(db, "old", OLD)


def test_an_old_hosts_new_worker_does_not_undo_a_migration_however_long_the_deploy_takes(db, old):
    migrate(db, NEW)
    old.replace_worker()
    let_an_hour_pass(db)
    old.review()
    assert in_effect(db) == AS_NEW
    assert db.execute("TABLE relay.current_problem").fetchall() == []


def test_nor_does_its_restart_which_becomes_a_problem_if_the_deploy_never_comes(db, old):
    migrate(db, NEW)
    old.stop()
    again = Host(db, "again", OLD)
    assert (again.overruled, in_effect(db)) == (["billing"], AS_NEW)
    let_an_hour_pass(db)
    again.review()
    assert in_effect(db) == AS_NEW
    assert db.execute("SELECT subject FROM relay.current_problem").fetchall() == [("deploy billing",)]


@pytest.mark.parametrize("migrating", [True, False])
def test_a_rolling_deploy_holds_while_workers_of_both_releases_die(db, old, migrating):
    if migrating:
        migrate(db, NEW)
    new = Host(db, "new", NEW)
    new.lose_worker()
    old.replace_worker()
    assert in_effect(db) == AS_NEW
    new.join()
    old.stop()
    assert in_effect(db) == AS_NEW


def test_a_rollback_by_migrate_keeps_the_newer_workers_topics_and_order_until_they_go(db, old):
    migrate(db, NEW)
    new = Host(db, "new", NEW)
    migrate(db, OLD)
    new.replace_worker()
    assert in_effect(db) == (*AS_NEW[:3], None)
    new.stop()
    assert in_effect(db) == AS_OLD


@pytest.mark.parametrize("how", ["rolling", "stop and start", "reload", "kill"])
def test_a_rollback_without_migrate_takes_effect_once_the_newer_host_has_gone(db, old, how):
    migrate(db, NEW)
    new = Host(db, "new", NEW)
    old.stop()
    if how == "reload":
        new.replace_worker(OLD)
        back = new
    elif how == "stop and start":
        new.stop()
        back = Host(db, "back", OLD)
        assert (back.overruled, in_effect(db)) == ([], AS_OLD)
    else:
        back = Host(db, "back", OLD)
        assert in_effect(db) == AS_NEW
        new.lose_worker() if how == "kill" else new.stop()
        back.review()
        assert in_effect(db) == AS_NEW  # it may be about to restart
    let_an_hour_pass(db)
    back.review()
    assert in_effect(db) == AS_OLD


def test_a_canary_takes_its_definition_with_it_and_a_migration_stays(db, old):
    Host(db, "canary", NEW).stop()
    assert in_effect(db) == AS_OLD
    migrate(db, NEW)
    Host(db, "restarting", NEW).stop()
    let_an_hour_pass(db)
    old.review()
    assert in_effect(db) == AS_NEW


def test_a_former_name_is_the_same_route_to_both_releases_and_through_a_rollback(db, old):
    def names():
        served = "SELECT DISTINCT jsonb_object_keys(routes) FROM relay.heartbeat"
        return db.execute("SELECT name FROM relay.route").fetchall(), db.execute(served).fetchall()

    renamed = OLD | {"name": "invoices", "formerly": ["billing"]}
    migrate(db, renamed)
    assert names() == ([("invoices",)], [("invoices",)])
    new = Host(db, "new", renamed)
    old.replace_worker()
    assert (old.ids, new.ids) == ({"billing": 1}, {"invoices": 1})
    migrate(db, OLD)
    new.replace_worker()
    assert names() == ([("billing",)], [("billing",)])


def test_a_new_route_with_a_renamed_routes_old_definition_is_not_taken_for_that_route(db):
    Host(db, "old", OLD).stop()
    db.execute("SELECT relay.rename_route(1, 'invoices')")
    Host(db, "new", OLD | {"name": "invoices"}).stop()
    back = Host(db, "back", OLD)
    let_an_hour_pass(db)
    back.review()
    served = db.execute("SELECT name, relay.is_served(id) FROM relay.route ORDER BY id").fetchall()
    assert served == [("invoices", False), ("billing", True)]


def test_a_former_name_that_is_another_route_is_refused(db):
    migrate(db, OLD, OLD | {"name": "invoices"})
    with pytest.raises(psycopg.Error, match="invoices cannot take over from billing"):
        migrate(db, OLD | {"name": "invoices", "formerly": ["billing"]})


def test_hosts_keep_a_migration_through_a_crash_carry_a_backlog_over_a_rename_and_roll_back(project):
    def write(name, options):
        project.app(f"""
        @app.handler({options})
        async def {name}(message):
            note(message, handler="{name}")

        @app.handler("*")
        async def audit(message): ...
        """)

    def likes():
        return project.db.execute("SELECT likes FROM relay.route WHERE name <> 'audit'").fetchall()

    write("invoices", '"order.*", "refund.*", formerly="billing"')
    (project.folder / "app.py").rename(project.folder / "new.py")
    write("billing", '"order.*"')
    old = project.start()
    [first] = project.worker_pids(old)
    project.cli("migrate", "new:app")
    os.kill(first, signal.SIGKILL)
    project.wait_until(lambda: set(project.worker_pids(old)) - {first})
    project.send(1, topic="refund.made", key="k")
    project.wait_for_notes(1)
    assert old.stop() == 0

    project.send(2, topic="order.made", key="k")
    new = project.start("new:app")
    project.wait_for_notes(2)
    assert [(n["handler"], n["payload"]) for n in project.notes()] == [("billing", 1), ("invoices", 2)]

    project.start().wait_for_event("relay.outdated")
    assert new.stop() == 0
    project.wait_until(lambda: let_an_hour_pass(project.db) or likes() == [(["order.%"],)], 90)
    assert project.count("route WHERE name = 'billing'") == 1
