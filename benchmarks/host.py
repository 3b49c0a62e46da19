"""How fast a host starts, stops and replaces a worker, and what it costs while idle.

python benchmarks/host.py
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

EMPTY = """
import pool
host = pool.Host("bench")
{services}
if __name__ == "__main__":
    host.run()
"""
IDLE_SERVICE = """
@host.service(per="worker")
class Idle(pool.BackgroundService):
    async def run(self, stopping):
        print(flush=True)
        await stopping.wait()
"""
ROUNDS = 7
IDLE_SECONDS = 3


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def measure(folder: Path, workers: int, *, idle: bool) -> dict[str, float]:
    (folder / "app.py").write_text(EMPTY.format(services=IDLE_SERVICE if workers else ""))
    env = os.environ | {"BENCH_WORKERS": str(workers or 1)}
    began = time.perf_counter()
    command = [sys.executable, "app.py"]
    with subprocess.Popen(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as host:
        assert host.stdout and host.stderr
        next(line for line in host.stderr if json.loads(line).get("event") == "host.ready")
        figures = {"ready_ms": (time.perf_counter() - began) * 1000}
        parent = psutil.Process(host.pid)
        children = parent.children()
        if idle:
            before = cpu_seconds([parent, *children])
            time.sleep(IDLE_SECONDS)
            figures["idle_cpu_percent"] = (cpu_seconds([parent, *children]) - before) / IDLE_SECONDS * 100
        figures["parent_mb"] = parent.memory_info().rss / 2**20
        if children:
            figures["worker_mb"] = children[0].memory_info().rss / 2**20
            for _ in children:
                host.stdout.readline()
            began = time.perf_counter()
            children[0].kill()
            host.stdout.readline()
            figures["replace_ms"] = (time.perf_counter() - began) * 1000
        began = time.perf_counter()
        host.send_signal(signal.SIGTERM)
        if host.wait():
            sys.exit(host.stderr.read().decode())
        return figures | {"stop_ms": (time.perf_counter() - began) * 1000}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for workers in (0, 1, 2):
            rounds = [measure(Path(folder), workers, idle=number == 0) for number in range(ROUNDS)]
            medians = {name: statistics.median(r[name] for r in rounds if name in r) for name in rounds[0]}
            print(
                json.dumps({"workers": workers} | {name: round(value, 1) for name, value in medians.items()})
            )


if __name__ == "__main__":
    main()
