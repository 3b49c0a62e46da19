"""Plans the faults, injects them while producers write, and leaves the evidence in a folder."""

import json
import random
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from typing import NamedTuple

from tests.faults import ordinary_day, producers  # noqa: F401 - it adds its kinds of fault
from tests.faults.faults import KINDS
from tests.faults.offers import Offers
from tests.faults.world import HEARTBEAT_TIMEOUT, ROUTES, SHUTDOWN_TIMEOUT, WORKERS, World, watch_end
from tests.support.waiting import wait_until

MOST_AT_ONCE = 16
ROUND = 125
"""Faults. Each round opens with one of each timed kind, alone."""
CALM = 1.5
"""Longer than the longest wait between tries to reconnect."""

IS_CALM = """
SELECT count(*) = %s AND bool_and(beat_at > now() - interval '1 s') AND NOT EXISTS (
    SELECT FROM relay.run WHERE isfinite(due) AND (suspicion > 0 OR due < now() - interval '1 s'))
FROM relay.heartbeat
"""
IS_DONE = """
SELECT NOT EXISTS (
    SELECT FROM relay.outbox UNION ALL SELECT FROM relay.run WHERE isfinite(due)
    UNION ALL SELECT FROM relay.message_group WHERE topic IS NOT NULL)
"""


class Step(NamedTuple):
    kind: str
    host: int
    alone: bool
    seed: int


def plan(seed, faults, hosts, left_out=()):
    """Every kind once, if there is room, and the rest by weight."""
    weights = {name: kind.weight for name, kind in KINDS.items() if name not in left_out}
    chance = random.Random(seed)
    kinds = chance.sample(list(weights), min(faults, len(weights)))
    kinds += chance.choices(list(weights), list(weights.values()), k=faults - len(kinds))
    chance.shuffle(kinds)
    steps = []
    for start in range(0, faults, ROUND):
        rest = kinds[start : start + ROUND]
        lone = [rest.pop(rest.index(kind)) for kind in KINDS if KINDS[kind].timed and kind in rest]
        for place, kind in enumerate(lone + rest):
            steps.append(Step(kind, chance.randrange(hosts), place < len(lone), chance.getrandbits(64)))
    return steps


def run(folder, *, seed, messages, faults, hosts, duration, slack, only=(), progress=lambda text: None):
    with World(folder, slack) as world:
        left_out = {} if world.has_clocks else {"step_clock": "faketime is not installed"}
        steps, under_way = plan(seed, faults, hosts, {*left_out, *KINDS.keys() - (only or KINDS)}), set()
        world.start(hosts)
        with world.admin() as admin:
            [version] = admin.execute("SHOW server_version").fetchone()
        began, gap = time.monotonic(), duration / max(faults, 1)

        def seconds_left():
            slow = sum(step.alone for step in steps) * 3 * CALM + len(under_way)
            return max(began + duration - time.monotonic(), len(steps) * gap + slow)

        url = world.url_for("shop", world.producers_link)
        world.producers = producers.Producers(
            url, folder / "produced", seed, messages, seconds_left, world.note_harm
        )
        world.callback(world.producers.close)
        offers = world.enter_context(closing(Offers(world, url, seed)))
        with ThreadPoolExecutor(MOST_AT_ONCE) as threads:
            while steps:
                # The last fifth is left for making up the time that the lone faults take.
                time.sleep(max(began + 0.8 * (faults - len(steps)) * gap - time.monotonic(), 0))
                while len(under_way) >= (1 if steps[0].alone else MOST_AT_ONCE):
                    under_way = _reap(under_way)
                if steps[0].alone:
                    _inject_alone(world, steps[0])
                    steps.pop(0)
                else:
                    under_way.add(threads.submit(_inject, world, steps.pop(0)))
                if (faults - len(steps)) % 50 == 0:
                    sent = messages - world.producers.left
                    progress(
                        f"{time.monotonic() - began:4.0f} s: {faults - len(steps)} faults, {sent:,} messages"
                    )
            while under_way:
                under_way = _reap(under_way)
        offers.close()
        wait_until(world.producers.is_done, duration + 120)
        facts = {"seed": seed, "hosts": hosts, "postgres": version, "routes": ROUTES, "left_out": left_out}
        facts |= {"heartbeat_timeout": HEARTBEAT_TIMEOUT, "shutdown_timeout": SHUTDOWN_TIMEOUT}
        facts |= _finish(world, patience=60 + duration / 4) | {"seconds": time.monotonic() - began}
        (folder / "run.json").write_text(json.dumps(facts))


def _reap(under_way):
    done, under_way = wait(under_way, return_when=FIRST_COMPLETED)
    for future in done:
        future.result()
    return under_way


def _inject(world, step):
    kind, host = KINDS[step.kind], world.hosts[step.host]
    scope, target = (host.name, host) if kind.scope == "host" else (kind.scope, world)
    with world.fault(step.kind, scope, step.alone) as record:
        kind.inject(target, random.Random(step.seed), record)


def _inject_alone(world, step):
    time.sleep(CALM)
    _wait_for(world, 15, IS_CALM, len(world.hosts) * WORKERS)
    _inject(world, step)
    time.sleep(0.3)
    _wait_for(world, 15, IS_CALM, len(world.hosts) * WORKERS)


def _wait_for(world, seconds, query, *parameters):
    """Giving up is no error here: whatever has gone wrong is the checker's to find."""
    with suppress(AssertionError):
        wait_until(lambda: world.holds(query, *parameters) or time.sleep(0.2), seconds)


def _finish(world, patience):
    _wait_for(world, patience, IS_DONE)
    unrouted = json.loads(world.cli("status", "--json"))["unrouted"]
    endings = [watch_end(host.running, "drained", host.running.process.terminate) for host in world.hosts]
    finished = world.holds(IS_DONE)
    if finished:
        world.set_release("command", "old")
        world.cli("run", "--until-empty", FAULTS_LATE_ROUTE="1")
    with world.admin() as admin:
        committed = [number for (number,) in admin.execute("SELECT transaction FROM business")]
        effects = [id for (id,) in admin.execute("SELECT id::text FROM effect")]
        dropped = dict(admin.execute("SELECT id::text, how FROM relay.dropped").fetchall())
        dead = admin.execute(
            "SELECT name, d.id::text FROM relay.dead_letter d JOIN relay.route r ON r.id = d.route"
        ).fetchall()
    return {
        "finished": finished,
        "unrouted": unrouted,
        "endings": endings,
        "committed": committed,
        "dead": dead,
        "dropped": dropped,
        "effects": effects,
    }
