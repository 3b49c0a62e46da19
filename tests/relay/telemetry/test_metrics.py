import os
import signal
import subprocess
import time
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from relay.admin import Admin
from relay.telemetry.meter import BOUNDS, DELIVERY, HANDLING, WIDTH, Sheet
from tests.support.pages import code_blocks
from tests.support.validators import ROOT, validator

APP = """
@app.handler("order.*", name="orders", max_attempts=2, backoff=0.01)
async def orders(message):
    if message.payload == "bad":
        raise ValueError("no")
    if message.payload == "block":
        time.sleep(600)
    if message.payload == "slow":
        await gate("go")

@app.handler("other", name="idle")
def idle(message): ...
"""


class Scraper:
    def __init__(self, project, **settings):
        self.project = project
        self.host = project.start(health__port=0, health__address="127.0.0.1", **settings)
        self.url = f"http://127.0.0.1:{self.host.wait_for_event('health.listening')['port']}/metrics"

    def text(self):
        with urllib.request.urlopen(self.url, timeout=20) as reply:
            return reply.read().decode()

    def values(self):
        samples = [s for family in text_string_to_metric_families(self.text()) for s in family.samples]
        return {"/".join([s.name.removeprefix("relay_"), *s.labels.values()]): s.value for s in samples}

    def wait_for(self, expected):
        def matching():
            values = self.values()
            return expected.items() <= values.items() and values

        return self.project.wait_until(matching)


def traffic(db):
    return db.execute(
        "SELECT name, sum(taken), sum(delivered), sum(failed), sum(dead)"
        " FROM relay.traffic JOIN relay.route ON id = route GROUP BY name"
    ).fetchall()


def test_metrics_and_activity_tell_what_a_host_has_done_and_is_doing(project):
    project.app(APP)
    scraper = Scraper(project, workers=2)
    began = time.monotonic()
    project.send(*range(20), "slow", topic="order.placed")
    project.send("bad", 1, 2, topic="order.placed", key="held")
    project.send(1, topic="nobody.wants")
    project.db.execute("SELECT relay.report_problem('source shop', 'overtaken', 'Look.', 3600)")
    project.db.execute(
        "INSERT INTO relay.refused (source, reason, id, body) VALUES ('shop', '', gen_random_uuid(), '')"
    )
    project.db.execute(
        "INSERT INTO relay.schedule (name, timing, topic, fingerprint, next_at, seen_at, paused)"
        " SELECT paused, 'every 60 s', 't', '', now() - interval '30 s', now(), paused"
        " FROM unnest('{t,f}'::boolean[]) paused"
    )

    values = scraper.wait_for(
        {
            "delivered_total/orders": 20,
            "failed_attempts_total/orders": 2,
            "dead_total/orders": 1,
            "in_flight/orders": 1,
            "pending/orders": 3,
            "due/orders": 1,
            "held_keys/orders": 1,
            "dead_letters/orders": 1,
            "delivered_total/idle": 0,
            "unrouted": 1,
            "outbox": 0,
            "workers/running": 2,
            "database_up": 1,
            "attempt_seconds_count/orders": 22,
            "delivery_seconds_count/orders": 20,
            "problems/source": 1,
            "problems/schedule_overdue": 1,
            "source_refused/shop": 1,
            "source_failing/shop": 1,
        }
    )
    assert values["attempt_seconds_count/orders"] == values["attempt_seconds_bucket/orders/+Inf"] == 22
    assert values["delivery_seconds_count/orders"] == values["delivery_seconds_bucket/orders/300"] == 20
    assert 0 < values["in_flight_oldest_seconds/orders"] < time.monotonic() - began
    assert 0 < values["oldest_seconds/orders"] < time.monotonic() - began
    busy = "heartbeat WHERE activity @@ '$.orders.in_flight == 1 && $.orders.oldest_seconds > 0'"
    project.wait_until(lambda: project.count(busy) == 1 and project.count("traffic WHERE lag_seconds > 0"))

    project.write("go")
    project.wait_until(lambda: project.count("heartbeat WHERE activity = '{}'") == 2)
    project.wait_until(lambda: traffic(project.db) == [("orders", 24, 21, 2, 1)])

    page = (ROOT / "docs/telemetry.md").read_text()
    names = {family.split()[0] for family in scraper.text().split("# TYPE ")[1:]}
    assert [name for name in names if f"`{name}`" not in page] == []
    rules = (ROOT / "deploy/prometheus/alerts.yml").read_text().replace("(", " ").replace("{", " ")
    used = {word.partition("[")[0].strip(")") for word in rules.split() if word.startswith("relay_")}
    assert used
    assert used <= names
    subprocess.run([validator("promtool"), "check", "metrics"], input=scraper.text().encode(), check=True)


def test_counters_outlive_workers_and_two_hosts_add_up_in_traffic(project):
    project.app(APP)
    scraper = Scraper(project)
    project.send(*range(30), topic="order.placed")
    scraper.wait_for({"delivered_total/orders": 30})
    project.wait_until_settled()
    os.kill(project.worker_pids(scraper.host)[0], signal.SIGKILL)
    assert scraper.wait_for({"worker_exits_total/crashed": 1})["delivered_total/orders"] == 30
    project.send(*range(12), topic="order.placed")
    scraper.wait_for({"delivered_total/orders": 42})
    assert scraper.host.stop() == 0

    project.send(*range(8), topic="order.placed")
    project.drain()  # exits within moments of its last delivery
    assert traffic(project.db) == [("orders", 50, 50, 0, 0)]


def test_a_blocked_worker_names_its_message_and_so_does_its_exit(project, database_url):
    project.app(APP)
    host, admin = project.start(routes__orders__timeout="10m"), Admin(database_url)
    [id] = project.send("block", topic="order.placed")
    [stuck] = project.wait_until(lambda: [each for each in admin.workers() if each["state"] == "stuck"])
    assert stuck["activity"]["orders"]["message_id"] == id

    admin.routes.pause("orders")
    os.kill(project.worker_pids(host)[0], signal.SIGKILL)
    [ended] = project.wait_until(lambda: admin.status()["exits"])
    assert (ended["pid"], ended["cause"]) == (stuck["pid"], "crashed")
    assert ended["first_in_hand"] == [{"route": "orders", "id": id}]


def test_a_histogram_counts_each_value_up_to_its_bound():
    memory = memoryview(bytearray(8 * WIDTH)).cast("d")
    meter = Sheet(memory).meter(30)
    for seconds in [4000, 0.001], [0.002]:
        meter.durations += seconds
        meter.write(1, 0, 0, 0)
    assert memory[HANDLING:DELIVERY].tolist() == [1, *[2] * (len(BOUNDS) - 1), 3, pytest.approx(4000.003)]
    meter.enqueued += [time.time() - 7200, time.time() - 600]
    meter.write(1, 0, 0, 0)
    assert memory[DELIVERY:].tolist() == [*[0] * (len(BOUNDS) - 1), 1, 2, pytest.approx(7800, abs=100)]


def test_a_scrape_answers_while_the_database_does_not(project):
    project.app(APP)
    scraper = Scraper(project, heartbeat_timeout=1)
    scraper.wait_for({"database_up": 1, "pending/orders": 0})
    with project.db.transaction():
        project.db.execute("LOCK relay.heartbeat")
        assert scraper.wait_for({"database_up": 0})["pending/orders"] == 0


def test_the_alert_rules_fire_when_they_should():
    folder = ROOT / "deploy/prometheus"
    subprocess.run([validator("promtool"), "check", "rules", "alerts.yml"], cwd=folder, check=True)
    subprocess.run([validator("promtool"), "test", "rules", "alerts.test.yml"], cwd=folder, check=True)


def test_the_pages_queries_run(db):
    queries = code_blocks("telemetry.md", "sql")
    assert queries
    for query in queries:
        assert db.execute(query).description
