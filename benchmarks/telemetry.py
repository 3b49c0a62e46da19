"""What telemetry costs, and whether Heroku's defaults fit a dyno.

python -m benchmarks.telemetry [overhead] [scrape] [memory]
"""

import json
import os
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import psycopg

from relay.embedded import EmbeddedPostgres
from relay.store.schema import migrate_sync
from relay.testing import throwaway_database
from tests.support.hosts import Project
from tests.support.receiver import Receiver

ROOT = Path(__file__).parents[1]
PAYLOAD = "json_build_object('n', n, 'text', repeat('x', 230))"

# Times every call that telemetry makes, since a 1% difference in throughput drowns in the noise of two runs.
TIMED_APP = """
import atexit
from relay.worker.reporter import Reporter
from relay.telemetry.backlog import BacklogCounter
from relay.telemetry.recorder import Recorder
from relay.telemetry.metrics import Metrics

spent = {}
def timed(cls, name):
    real = getattr(cls, name)
    async def call(*arguments, **options):
        began = time.perf_counter()
        try:
            return await real(*arguments, **options)
        finally:
            spent.setdefault(cls.__name__, []).append(time.perf_counter() - began)
    setattr(cls, name, call)
for cls, name in [(Reporter, "report"), (BacklogCounter, "step"), (Recorder, "step"), (Metrics, "render")]:
    timed(cls, name)
atexit.register(lambda: note(spent=spent))

@app.handler("bulk", name="bulk")
async def parse(message):
    message.payload

@app.handler("ping")
async def ping(message):
    note(latency=time.time() - message.payload)
"""


@contextmanager
def new_project(server_url: str) -> Iterator[Project]:
    with throwaway_database(server_url) as url, tempfile.TemporaryDirectory() as folder:
        migrate_sync(url)
        with psycopg.connect(url, autocommit=True) as db, closing(Project(Path(folder), url, db)) as project:
            yield project


def fill(project: Project, count: int, key: str = "NULL", payload: str = PAYLOAD) -> None:
    project.db.execute(
        f"INSERT INTO relay.outbox (topic, key, payload) SELECT 'bulk', {key}, {payload}"
        f" FROM generate_series(1, {count}) n"
    )


def calls(project: Project) -> dict[str, list[float]]:
    found: dict[str, list[float]] = {}
    for note in project.notes():
        for name, times in note.get("spent", {}).items():
            found.setdefault(name, []).extend(times)
    return found


def overhead(project: Project, count: int = 600_000) -> None:
    project.app(TIMED_APP)
    fill(project, count, key="n % 1000")
    host = project.start("--until-empty", workers=2)
    began = time.perf_counter()
    host.wait(120)
    seconds = time.perf_counter() - began
    print(f"overhead: {count / seconds:,.0f} messages/s for {seconds:.1f} s, on 2 workers")
    for name, times in calls(project).items():
        print(f"  {name}: {len(times)} calls took {sum(times) / (2 * seconds):.2%} of the workers' time")


def scrape(project: Project, count: int = 1_000_000) -> None:
    project.app(TIMED_APP)
    project.cli("migrate")
    project.db.execute("UPDATE relay.route SET paused = true WHERE name = 'bulk'")
    fill(project, count, key="n", payload="'1'")
    while project.db.execute("SELECT more FROM relay.intake(8192, 60)").fetchone() == (True,):
        pass
    project.db.execute("VACUUM")
    began = time.perf_counter()
    project.db.execute("SELECT sum(ready) FROM relay.backlog")
    print(f"scrape: {count:,} pending runs. The view takes {time.perf_counter() - began:.2f} s.")

    host = project.start(health__port=0, health__address="127.0.0.1")
    url = f"http://127.0.0.1:{host.wait_for_event('health.listening')['port']}/metrics"
    times, page = [], ""
    while len(times) < 50 or f'relay_pending{{route="bulk"}} {count}' not in page:
        project.send(time.time(), topic="ping")
        began = time.perf_counter()
        with urllib.request.urlopen(url) as reply:
            page = reply.read().decode()
        times.append(time.perf_counter() - began)
        time.sleep(0.05)
    host.stop()
    steps, latencies = (
        calls(project)["BacklogCounter"],
        [n["latency"] for n in project.notes() if "latency" in n],
    )
    for name, values in {"A scrape": times, "A step of the count": steps, "A delivery": latencies}.items():
        median, most = statistics.median(values) * 1000, max(values) * 1000
        print(f"  {name}: median {median:.1f} ms, most {most:.1f} ms, of {len(values)}")


def memory(project: Project, count: int = 20_000) -> None:
    with Receiver() as receiver:
        variables = json.loads((ROOT / "app.json").read_text())["env"]
        project.environment |= {name: it["value"] for name, it in variables.items() if "value" in it}
        project.environment["RELAY_ROUTES__WEBHOOK__TO"] = receiver.url
        fill(project, count, key="n % 1000")
        fill(project, 300, payload="to_json(repeat('x', 1000000))")
        host = project.start()
        processes, peak = [psutil.Process(host.pid), *host.descendants()], 0
        while len(receiver.requests) < count + 300:
            peak = max(peak, sum(process.memory_info().rss for process in processes))
            time.sleep(0.02)
    print(f"memory: app.json's {len(processes)} processes peak at {peak >> 20} MB resident, of 512")
    if peak >= 512 << 20:
        sys.exit("That does not fit a dyno.")


def main() -> None:
    parts: dict[str, Callable[[Project], None]] = {part.__name__: part for part in (overhead, scrape, memory)}
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"No such part: {', '.join(unknown)}. Choose from {', '.join(parts)}.")
    with EmbeddedPostgres(binaries=os.environ.get("RELAY_TEST_POSTGRES_BIN")) as server:
        for name in sys.argv[1:] or parts:
            with new_project(server.url) as project:
                parts[name](project)


if __name__ == "__main__":
    main()
