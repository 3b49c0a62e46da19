import os
import signal

from prometheus_client.parser import text_string_to_metric_families

SOURCE = """
from prometheus_client import Counter, Gauge, Histogram

orders = Counter("orders", "Orders priced", ["shop"])
seconds = Histogram("pricing_seconds", "Time to price", buckets=[1, 2])
busy = Gauge("busy", "Work in hand")

@host.service(per="worker")
class Prices(pool.BackgroundService):
    def start(self):
        orders.labels("a").inc(3)
        seconds.observe(1.5)
        busy.set(7)
        say("priced")
"""


def scrape(app):
    status, text = app.get("/metrics")
    assert status == 200
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_counts_of_all_workers_are_summed_and_outlive_them_while_gauges_name_theirs(launch):
    app = launch(SOURCE, workers=2, health=True)
    first, second = app.wait_for("priced", 2)
    app.until(lambda: scrape(app).get(("orders_total", "a")) == 6)
    os.kill(first["pid"], signal.SIGKILL)
    third = app.wait_for("priced", 3)[2]
    app.until(lambda: scrape(app)["orders_total", "a"] == 9)
    assert scrape(app) == {
        ("orders_total", "a"): 9,
        ("pricing_seconds_bucket", "1.0"): 0,
        ("pricing_seconds_bucket", "2.0"): 3,
        ("pricing_seconds_bucket", "+Inf"): 3,
        ("pricing_seconds_count",): 3,
        ("pricing_seconds_sum",): 4.5,
        ("busy", second["worker"]): 7,
        ("busy", third["worker"]): 7,
    }
