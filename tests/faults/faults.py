"""The faults. Each does its harm, mends what only an operator could, and returns when it is over."""

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import psutil
import psycopg

from tests.faults.world import HEARTBEAT_TIMEOUT, WEBHOOK_TIMEOUT, watch_end
from tests.support.servers import alter_system
from tests.support.waiting import wait_until


@dataclass(frozen=True)
class Kind:
    inject: Callable
    scope: str
    """What it strikes. For "host", one is chosen and passed in place of the world."""
    weight: int
    timed: bool
    """Whether some of them run with no other fault about, so that a bound can be held to."""


KINDS = {}


def fault(scope, weight, timed=False):
    def register(inject):
        KINDS[inject.__name__] = Kind(inject, scope, weight, timed)
        return inject

    return register


def a_worker(host, chance):
    """The one that started a job last, and so has the most to lose."""

    def workers():
        with suppress(psutil.NoSuchProcess):
            return [
                child for child in host.running.descendants() if "spawn_main" in " ".join(child.cmdline())
            ]

    found = wait_until(workers)
    return max(
        chance.sample(found, len(found)), key=lambda worker: host.recent_jobs().rfind(f" {worker.pid} ")
    )


def briefly_or_past_the_heartbeat(chance):
    time.sleep(chance.uniform(0.2, 1) if chance.random() < 0.6 else HEARTBEAT_TIMEOUT + chance.uniform(0, 2))


def replace(host, record, how, end):
    record["endings"] = [watch_end(host.running, how, end)]
    record["pids"] = record["endings"][0]["pids"]
    host.start()


@fault("host", 90, timed=True)
def kill_worker(host, chance, record):
    worker = a_worker(host, chance)
    record.update(began=time.monotonic(), pids=[worker.pid])
    with suppress(psutil.NoSuchProcess):
        worker.kill()
    time.sleep(0.3)


@fault("host", 25)
def kill_parent(host, chance, record):
    replace(host, record, "killed", host.running.process.kill)


@fault("host", 35, timed=True)
def kill_host(host, chance, record):
    replace(host, record, "killed", host.running.kill)


@fault("host", 30)
def freeze_worker(host, chance, record):
    with suppress(psutil.NoSuchProcess):  # its parent may take it for stuck
        worker = a_worker(host, chance)
        worker.suspend()
        briefly_or_past_the_heartbeat(chance)
        worker.resume()


@fault("host", 30)
def freeze_host(host, chance, record):
    host.running.signal_all(signal.SIGSTOP)
    briefly_or_past_the_heartbeat(chance)
    host.running.signal_all(signal.SIGCONT)


@fault("host", 30, timed=True)
def sigterm_storm(host, chance, record):
    def storm():
        everyone = [psutil.Process(host.running.pid), *host.running.descendants()]
        for process in chance.sample(everyone * 5, 5 * len(everyone)):
            with suppress(psutil.NoSuchProcess):
                process.terminate()
            time.sleep(chance.uniform(0, 0.02))

    replace(host, record, "drained", storm)


@fault("every host", 8)
def rolling_deploy(world, chance, record):
    record["endings"] = []
    for host in world.hosts:
        with world.lock(host.name):
            old = host.running
            host.start()
            record["endings"].append(watch_end(old, "drained", old.process.terminate))


@fault("every host", 4)
def poison_message(world, chance, record):
    its_id = world.producers.send("poison")
    with suppress(AssertionError):  # the checker will say so
        wait_until(lambda: time.sleep(0.3) or world.holds(IS_DEAD, its_id), 60)


IS_DEAD = "SELECT EXISTS (SELECT FROM relay.dead_letter WHERE id = %s)"


@fault("host", 120)
def step_clock(host, chance, record):
    host.clock.set(chance.choice([-86_400, -3600, -600, 0, 600, 3600, 86_400]))


@fault("host", 130)
def cut_links(host, chance, record):
    host.link.refusing = True
    host.link.cut()
    time.sleep(chance.uniform(0, 0.3))
    host.link.refusing = False


def lose_a_reply(link, request):
    link.cut_after = request
    with suppress(AssertionError):
        wait_until(lambda: not link.cut_after, 1)
        return
    link.cut_after = b"\0"  # any request
    with suppress(AssertionError):
        wait_until(lambda: not link.cut_after, 5)


@fault("host", 140)
def cut_after_commit(host, chance, record):
    lose_a_reply(host.link, chance.choice([b".exchange(", b".settle("]))


@fault("producers", 50)
def cut_after_producers_commit(world, chance, record):
    lose_a_reply(world.producers_link, b"COMMIT")


@fault("host", 50)
def slow_links(host, chance, record):
    host.link.delay = chance.uniform(0.02, 0.3)
    time.sleep(chance.uniform(0.3, 1.5))
    host.link.delay = 0


@fault("host", 30)
def drop_links(host, chance, record):
    host.link.freeze(new_links_too=chance.random() < 0.5)
    briefly_or_past_the_heartbeat(chance)
    host.link.freezing_new_links = False
    host.link.cut()


@fault("database", 14)
def restart_database(world, chance, record):
    world.server.restart()


@fault("database", 14, timed=True)
def crash_database(world, chance, record):
    world.server.stop("immediate")
    time.sleep(chance.choice([0, 0, 1, HEARTBEAT_TIMEOUT + 1]))
    world.server.start()


@fault("database", 14)
def read_only_database(world, chance, record):
    with world.admin() as admin:
        alter_system(admin, "default_transaction_read_only", "on")
        time.sleep(chance.uniform(0.3, 1.5))
        alter_system(admin, "default_transaction_read_only", "off")


@fault("database", 8)
def fail_over(world, chance, record):
    standby = world.add_standby()
    time.sleep(chance.uniform(0.3, 1))
    record["began"] = time.monotonic()
    world.fail_over(standby)


@fault("database", 12)
def exhaust_connections(world, chance, record):
    def take_the_rest():
        with suppress(psycopg.OperationalError):
            for _ in range(1000):
                taken.callback(world.connect().close)

    with world.admin() as admin, ExitStack() as taken:
        take_the_rest()
        record["began"] = time.monotonic()
        links = [host.link for host in world.hosts]
        for link in links:  # or they would win their own places back
            link.delay = 0.5
        admin.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'hosts'")
        time.sleep(0.1)
        take_the_rest()
        for link in links:
            link.delay = 0
        time.sleep(chance.uniform(0.5, 1.5))


@fault("snapshot", 15)
def hold_old_snapshot(world, chance, record):
    with suppress(psycopg.OperationalError), world.connect() as admin:  # another fault may end it
        admin.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM relay.run")
        time.sleep(chance.uniform(1, 4))


def spoil_webhook(world, mood, seconds):
    world.webhook.mood = mood
    time.sleep(seconds)
    world.webhook.mood = "well"


@fault("webhook", 25, timed=True)
def hang_webhook(world, chance, record):
    spoil_webhook(world, "hanging", WEBHOOK_TIMEOUT * chance.uniform(0.5, 1.4))


@fault("webhook", 25)
def trickle_webhook(world, chance, record):
    spoil_webhook(world, "trickling", WEBHOOK_TIMEOUT * chance.uniform(0.5, 1.4))


@fault("webhook", 55)
def flap_webhook(world, chance, record):
    for _ in range(chance.randint(1, 3)):
        world.webhook.shut()
        time.sleep(chance.uniform(0, 0.3))
        world.webhook.open()
        spoil_webhook(world, "failing", chance.uniform(0, 0.2))
        time.sleep(chance.uniform(0, 0.1))


@fault("handler", 60)
def flap_handler(world, chance, record):
    (world.folder / "unreachable").touch()
    time.sleep(chance.uniform(0.1, 1))
    (world.folder / "unreachable").unlink()
