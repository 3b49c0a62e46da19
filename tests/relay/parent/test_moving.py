"""A copy of the database made by logical replication has the rows, and sequences that start again."""

import json

import psycopg

from tests.faults.moving import BRISK, Move
from tests.support.hosts import first_arrivals, project_on
from tests.support.servers import own_server

APP = """
@app.handler("test")
async def everything(message):
    note(message)
"""


def test_the_steps_of_the_page_move_a_backlog_whole_and_in_order(tmp_path):
    with own_server(**BRISK) as old, own_server(**BRISK) as new, project_on(old.url, tmp_path) as project:
        project.app(APP)
        host = project.start(retention=0)
        move = Move(old, new)
        move.subscribe()
        project.send(*range(100), key="k")
        project.wait_until(lambda: len(project.notes()) == 100 and not project.count("message"))
        project.cli("routes", "pause", "everything")
        project.send(*range(100, 110), key="k")
        project.wait_until(lambda: project.count("message") == 10)
        assert host.stop() == 0
        project.send(*range(110, 120), key="k")
        move.cut_over()

        project.db.close()
        project.db, project.environment["DATABASE_URL"] = psycopg.connect(new.url, autocommit=True), new.url
        project.send(*range(120, 130), key="k")  # a producer gets there first
        project.app(f"{APP}\napp.handler('other', name='added')(everything)")
        project.start()
        project.cli("routes", "resume", "everything")
        project.send(130, key="k")
        project.wait_for_notes(131)
        assert first_arrivals(project.notes()) == {"k": list(range(131))}


def test_a_move_behind_a_pooler_is_noticed_without_a_new_connection(db):
    route = {"name": "all", "topics": ["*"], "ordered": True, "dead_holds_key": True}
    db.execute("SELECT relay.register(%s)", [json.dumps([route])])
    db.execute("INSERT INTO relay.outbox (topic, payload) SELECT 't', '0' FROM generate_series(1, 50)")
    db.execute("SELECT relay.intake(100, 60); SELECT relay.tidy(10); SELECT relay.tidy(10)")
    db.execute("ALTER SEQUENCE relay.last_seq RESTART; ALTER TABLE relay.outbox ALTER position RESTART")
    db.execute("INSERT INTO relay.outbox (topic, payload) VALUES ('t', '0')")
    db.execute("SELECT relay.tidy(10)")
    assert db.execute("SELECT taken FROM relay.intake(100, 60)").fetchone() == (1,)
    assert db.execute("SELECT count(*), max(seq) FROM relay.message").fetchone() == (51, 51)


def test_the_relays_sequences_are_all_repaired_and_the_applications_are_left_alone(db):
    owners = """
        SELECT refobjid::regclass::text FROM pg_depend JOIN pg_sequence ON seqrelid = objid
        WHERE classid = 'pg_class'::regclass AND deptype IN ('a', 'i') ORDER BY 1"""
    assert [name for (name,) in db.execute(owners)] == ["relay.outbox", "relay.refused", "relay.route"]
    db.execute("CREATE TABLE relay.theirs (id serial); INSERT INTO relay.theirs VALUES (1000)")
    db.execute("SELECT relay.repair_sequences()")
    assert db.execute("SELECT nextval('relay.theirs_id_seq')").fetchone() == (1,)
