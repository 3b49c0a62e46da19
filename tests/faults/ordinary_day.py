"""What teams do to a running system on an ordinary day. The fault run treats each as one more fault."""

import time
from contextlib import contextmanager, suppress

import psycopg

from tests.faults.faults import briefly_or_past_the_heartbeat, fault, kill_worker
from tests.faults.moving import Move
from tests.faults.world import DATABASE_TIMEOUT, watch_end
from tests.support.waiting import wait_until

TABLES = "SELECT array_agg(tablename::text ORDER BY tablename) FROM pg_tables WHERE schemaname = 'relay'"
HOT_TABLES = ["outbox", "message", "large_payload", "run", "route", "heartbeat"]
IS_TAKEN_IN = "SELECT NOT EXISTS (SELECT FROM relay.outbox WHERE created_at < %s AND deliver_at IS NULL)"
END_HOSTS_BACKENDS = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'hosts'"


@fault("every host", 8)
def deploy_and_roll_back(world, chance, record):
    """The new release renames a route and gives it one more topic. Old workers die and are recycled."""
    world.migrate("new")
    record.update(endings=[], deployed=time.monotonic())
    crashing, recycling = chance.sample(world.hosts, 2)
    with world.fault("kill_worker", crashing.name) as crash:
        kill_worker(crashing, chance, crash)
    with world.lock(recycling.name):
        recycling.reload()
    roll(world, chance, "new", record)

    record["rolled_back"] = time.monotonic()
    now = wait_until(lambda: world.holds("SELECT now()"), 120)
    with suppress(AssertionError):  # the checker will say so
        wait_until(lambda: world.holds(IS_TAKEN_IN, now) or time.sleep(0.2), 120)
    if chance.random() < 0.5:
        world.migrate("old")
    roll(world, chance, "old", record)


def roll(world, chance, release, record):
    for host in world.hosts:
        with world.lock(host.name):
            world.set_release(host.name, release)
            if chance.random() < 0.5:
                host.reload()
            else:
                old = host.running
                host.start()
                record["endings"].append(watch_end(old, "drained", old.process.terminate))


@contextmanager
def as_the_application(world, record):
    try:
        with world.admin() as admin:
            yield admin
    except psycopg.errors.DeadlockDetected:
        world.note_harm(f"{record['kind']} was ended by a deadlock")


@fault("database", 8)
def vacuum_full(world, chance, record):
    with as_the_application(world, record) as admin:
        for table in admin.execute(TABLES).fetchone()[0]:
            admin.execute(f"VACUUM FULL relay.{table}")


@fault("database", 8)
def reindex(world, chance, record):
    """It can deadlock with whatever reads a table and then writes to it. Only the hosts give way."""
    with world.lock("reindexing"), as_the_application(world, record) as admin:
        for table in admin.execute(TABLES).fetchone()[0]:
            admin.execute(f"REINDEX TABLE relay.{table}")


@fault("database", 30, timed=True)
def lock_table(world, chance, record):
    """Alone, it takes a table that every worker needs, for longer than their calls may last."""
    with as_the_application(world, record) as admin, admin.transaction():
        tables = HOT_TABLES if record["alone"] else admin.execute(TABLES).fetchone()[0]
        record["table"] = chance.choice(tables)
        admin.execute(f"LOCK relay.{record['table']}")
        time.sleep(DATABASE_TIMEOUT + 1.5) if record["alone"] else briefly_or_past_the_heartbeat(chance)


@fault("database", 10)
def rotate_password(world, chance, record):
    world.rotate_password()
    with world.admin() as admin:
        admin.execute(END_HOSTS_BACKENDS)


@fault("database", 8)
def crash_without_synchronous_commit(world, chance, record):
    """Only the hosts go without it. A producer that did would lose its own commits."""
    with world.admin() as admin:
        admin.execute("ALTER ROLE hosts SET synchronous_commit = off")
        admin.execute(END_HOSTS_BACKENDS)
    time.sleep(chance.uniform(1, 2))
    world.server.restart("immediate")
    with world.admin() as admin:
        admin.execute("ALTER ROLE hosts RESET synchronous_commit")
        admin.execute(END_HOSTS_BACKENDS)


@fault("database", 4)
def move_by_logical_replication(world, chance, record):
    new = world.add_server()
    move = Move(world.server, new)
    move.subscribe()
    time.sleep(chance.uniform(0.5, 1.5))
    record["began"] = time.monotonic()
    move.cut_over()
    world.move_to(new)


def watch_for_reports(world, record, kind, cause):
    """Notes how long each way of asking takes to give the cause. Amid other faults it only lasts a while."""
    if not record["alone"]:
        time.sleep(1)
        return
    asks = {
        "relay status --check": lambda: cause in world.complaint("status", "--check"),
        "relay doctor": lambda: cause in world.complaint("doctor"),
        "A metric": lambda: f'relay_problems{{kind="{kind}"}}' in world.hosts[0].metrics(),
    }
    record["reported"] = dict.fromkeys(asks)
    for name, ask in asks.items():
        with suppress(AssertionError):  # the checker will say so
            wait_until(lambda ask=ask: ask() or time.sleep(0.2), 60)
            record["reported"][name] = time.monotonic() - record["began"]


@fault("database", 6, timed=True)
def full_disk(world, chance, record):
    """A trigger raises what PostgreSQL does, when the log needs to grow. A real small disk needs root."""
    with world.admin() as admin:
        admin.execute("INSERT INTO disk_is_full VALUES (true)")
        world.producers.send("order.placed")
        watch_for_reports(world, record, "intake", "No space left on device")
        admin.execute("DELETE FROM disk_is_full")


@fault("database", 6, timed=True)
def break_a_duty(world, chance, record):
    with as_the_application(world, record) as admin:
        admin.execute("ALTER TABLE relay.sweep RENAME empty_seq TO misplaced")
        watch_for_reports(world, record, "duty", "empty_seq")
        admin.execute("ALTER TABLE relay.sweep RENAME misplaced TO empty_seq")
