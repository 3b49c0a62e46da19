"""This release beside a made-up next one, and its migration beside a backup."""

from concurrent.futures import ThreadPoolExecutor

import psycopg

from relay.store.schema import latest_version

# With a file named `step`, this is the next release, and that is its migration.
APP = """
if (HERE / "step").exists():
    from relay.store import schema
    steps = [*schema.migrations(), (HERE / "step").read_text()]
    schema.migrations, schema.LOCK_TRIES = lambda: steps, int(os.environ.get("TRIES", 8))

@app.handler("*", timeout=100)
async def held_up(message):
    note(message)
    if message.payload == "long":
        await gate("go")
"""
ADDS_COLUMNS = "".join(
    f"ALTER TABLE {{schema}}.{table} ADD extra text;" for table in ("outbox", "message", "run")
)
SHUTS_OUT_OLD_RELEASES = f"UPDATE {{schema}}.schema_version SET oldest_reader = {latest_version() + 1};"


def test_a_backup_blocks_no_start_and_a_pending_step_gives_way_to_producers(project, db, database_url):
    project.app(APP)
    with psycopg.connect(database_url) as backup:
        backup.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        for (table,) in db.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'relay'"):
            backup.execute(f"SELECT FROM relay.{table}")
        assert "is up to date" in project.cli("migrate").stdout
        project.start()

        project.write("step", ADDS_COLUMNS)
        project.environment["TRIES"] = "2"
        db.execute("SET lock_timeout = '5s'")
        sent = 0
        with ThreadPoolExecutor() as threads:
            migration = threads.submit(project.cli, "migrate", check=False)
            while not migration.done():
                project.send(sent, key="k")
                project.wait_for_notes(sent := sent + 1)
        assert migration.result().returncode == 1
        assert "perhaps a backup" in migration.result().stderr
        assert project.count("schema_version") == latest_version()
    assert project.payloads() == list(range(sent))


def test_the_old_release_runs_through_a_migration_and_after_it(project):
    project.app(APP)
    old = project.start()
    project.send("long", 1, key="k")
    project.wait_for_notes(1)

    project.write("step", ADDS_COLUMNS)
    too_soon = project.cli("run", check=False)
    assert too_soon.returncode == 1
    assert "Run: relay migrate" in too_soon.stderr
    project.cli("migrate")
    project.write("go")
    project.send(2, key="k")
    project.send(*range(100, 400))
    project.wait_until_settled()
    assert old.stop() == 0
    assert not old.events("database.lost")

    project.send(3, key="k")
    project.drain()
    (project.folder / "step").unlink()
    project.send(4, key="k")
    project.drain()
    assert project.payloads(key="k") == ["long", 1, 2, 3, 4]
    assert sorted(project.payloads(key=None)) == list(range(100, 400))


def test_a_release_that_is_too_old_for_the_schema_refuses_and_names_the_fix(project):
    project.app(APP)
    project.send(1)
    project.write("step", SHUTS_OUT_OLD_RELEASES)
    project.cli("migrate")
    (project.folder / "step").unlink()
    for command in ("run", "migrate"):
        refused = project.cli(command, check=False)
        assert refused.returncode == 1
        assert "Upgrade outbox-relay" in refused.stderr
    assert project.count("outbox") == 1
